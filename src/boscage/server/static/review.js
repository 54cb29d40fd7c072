// The review page's state and event handlers.

import { addSubmitListener, createTokenStore, fetchJson, getElement } from "./common.js";
import { formatScore, renderCaseValues, renderHistory, renderLastVerdict, renderRecentVerdicts } from "./views.js";

const POLL_INTERVAL_MILLISECONDS = 4000;
const BUTTON_ID_BY_KEY = { p: "positive", n: "negative", s: "skip", u: "undo" };
const SIGNED_IN_ELEMENT_IDS = ["workspace", "backlog-status", "change-reviewer"];
const GENERIC_POSITIVE_LABEL = /^(1|1\.0|true|positive)$/i; // adds nothing to the button's text
const INVALID_TOKEN_MESSAGE = "That token is not valid. The server prints a review link at each start.";
const HTTP_UNAUTHORIZED = 401;
const HTTP_CONFLICT = 409;
const HTTP_SERVER_ERROR = 500;

const { getToken, setToken } = createTokenStore("reviewer-token");
const undoStack = []; // the IDs of the cases that this tab has answered or skipped
let reviewer = sessionStorage.getItem("reviewer") ?? "";
let pageState = { case: null, recent: [], backlog: 0, skipped: 0 }; // the server's latest ReviewPageState
let pendingCorrection = null; // the case ID and the verdict that the correction dialog submits
let isBusy = false;

const postReviewRequest = (route, fields) => fetchJson(getToken(), `/review/${route}`, { reviewer, ...fields });
const getUndoCaseId = () => undoStack.at(-1) ?? pageState.recent[0]?.id;
const isSignedIn = () => !getElement("workspace").hidden;
const isCorrectionOpen = () => getElement("correction").open;

/** Write `message` to the live region for screen readers. */
function announceStatus(message) {
  getElement("announcement").textContent = message;
}

function focusCaseHeading() {
  getElement("case-heading").focus({ preventScroll: true });
}

function setBusy(value) {
  isBusy = value;
  document.body.ariaBusy = value;
}

/**
 * Run the async function `action`, and show its error in `errorElement`.
 *
 * A call during another action is dropped, so that an early key press cannot answer a case that is not yet displayed.
 * Success clears the previous error, except a 4xx error if `keepClientError` is set.
 */
async function runAction(action, { errorElement = getElement("error"), keepClientError = false } = {}) {
  if (isBusy) return;
  setBusy(true);
  try {
    await action();
    if (!keepClientError || errorElement.dataset.isClientError === "false") errorElement.textContent = "";
  } catch (error) {
    const isUnauthorized = error.status === HTTP_UNAUTHORIZED;
    errorElement.textContent = isUnauthorized ? INVALID_TOKEN_MESSAGE : error.message;
    errorElement.dataset.isClientError = error.status < HTTP_SERVER_ERROR;
    if (isUnauthorized) setToken("");
    if (isUnauthorized || !isSignedIn()) showSignIn();
  } finally {
    setBusy(false);
  }
}

function showSignIn() {
  getElement("correction").close();
  for (const id of SIGNED_IN_ELEMENT_IDS) getElement(id).hidden = true;
  getElement("sign-in").hidden = false;
  getElement("token-field").hidden = Boolean(getToken());
  getElement("name").value = reviewer || localStorage.getItem("reviewer");
  const needsOnlyToken = getElement("name").value && !getToken();
  getElement(needsOnlyToken ? "token" : "name").focus();
}

/** Replace `pageState` with `newState`, and update the DOM. */
function updatePage(newState) {
  const isNewCase = newState.case && newState.case.id !== pageState.case?.id;
  if (JSON.stringify(newState.recent) !== JSON.stringify(pageState.recent) || !isSignedIn()) {
    getElement("last-verdict").replaceChildren(...renderLastVerdict(newState.recent[0]));
    getElement("recent").replaceChildren(...renderRecentVerdicts(newState.recent, openCase));
  }
  pageState = newState;
  const { case: currentCase, backlog, skipped, positive_class: positiveClass } = pageState;
  for (const id of SIGNED_IN_ELEMENT_IDS) getElement(id).hidden = false;
  getElement("sign-in").hidden = true;
  getElement("change-reviewer").textContent = reviewer;
  getElement("backlog").textContent = backlog.toLocaleString();
  getElement("positive-class").textContent = GENERIC_POSITIVE_LABEL.test(positiveClass) ? "" : `(${positiveClass})`;
  getElement("case").hidden = !currentCase;
  getElement("empty").hidden = Boolean(currentCase);
  getElement("empty-reason").textContent = formatEmptyReason(pageState);
  getElement("restore").hidden = !skipped;
  for (const id of ["positive", "negative", "skip", "note"]) getElement(id).disabled = !currentCase;
  getElement("undo").disabled = getUndoCaseId() === undefined;
  if (isNewCase) {
    getElement("case-id").textContent = currentCase.id;
    getElement("values").replaceChildren(...renderCaseValues(currentCase));
    getElement("note").value = "";
    // Move the focus off the clicked button, or the space bar would repeat its verdict on the new case.
    if (!isCorrectionOpen()) focusCaseHeading();
    scrollTo(0, 0);
  }
}

function formatEmptyReason({ backlog, skipped }) {
  const leasedCount = backlog - skipped;
  const sentences = [];
  if (skipped) sentences.push(`You skipped ${skipped.toLocaleString()}.`);
  if (leasedCount > 0) sentences.push(`Other reviewers hold ${leasedCount.toLocaleString()}.`);
  sentences.push("New cases appear here as they come.");
  return sentences.join(" ");
}

async function loadNextCase() {
  updatePage(await postReviewRequest("next"));
}

async function submitVerdict(verdict) {
  const { id } = pageState.case;
  try {
    const record = await postReviewRequest("verdict", { id, verdict, note: getElement("note").value });
    undoStack.push(id);
    const score = formatScore(record.score);
    announceStatus(`Case ${id} is ${verdict}. Its stage was ${record.stage} and its score ${score}.`);
  } catch (error) {
    if (error.status === HTTP_CONFLICT) await loadNextCase();
    error.message = `Your verdict on ${id} was not confirmed. ${error.message}`;
    throw error;
  }
  try {
    await loadNextCase();
  } catch (error) {
    updatePage({ ...pageState, case: null }); // the verdict is stored, so its case must not stay on the page
    throw error;
  }
}

async function skipCase() {
  const { id } = pageState.case;
  const newState = await postReviewRequest("skip", { id });
  undoStack.push(id);
  updatePage(newState);
  announceStatus(`Skipped case ${id}.`);
}

async function undoLastAction() {
  const id = getUndoCaseId();
  const note = pageState.recent.find((record) => record.id === id)?.note ?? "";
  const newState = await postReviewRequest("undo", { id }).catch((error) => {
    if (error.status === HTTP_CONFLICT) undoStack.pop();
    throw error;
  });
  undoStack.pop();
  updatePage(newState);
  getElement("note").value = note;
  announceStatus(`Undone. Case ${id} is open again.`);
}

async function restoreSkippedCases() {
  updatePage(await postReviewRequest("restore"));
}

/** Show a case's history in the correction dialog, which offers the opposite of the current verdict. */
async function showCorrectionDialog(id) {
  const query = new URLSearchParams({ id });
  const { case: reviewedCase, answers: records } = await fetchJson(getToken(), `/review/history?${query}`);
  const verdict = records.at(-1).verdict === "positive" ? "negative" : "positive";
  pendingCorrection = { id: reviewedCase.id, verdict };
  getElement("correction-id").textContent = reviewedCase.id;
  getElement("history").replaceChildren(...renderHistory(records));
  getElement("correction-values").replaceChildren(...renderCaseValues(reviewedCase));
  getElement("correction-note").value = "";
  getElement("correction-error").textContent = "";
  getElement("correct-button").className = verdict;
  getElement("correct-button").textContent = `Change to ${verdict}`;
  if (!isCorrectionOpen()) getElement("correction").showModal();
}

function openCase(id) {
  runAction(() => showCorrectionDialog(id));
}

async function submitCorrection() {
  await postReviewRequest("correct", { ...pendingCorrection, note: getElement("correction-note").value });
  await showCorrectionDialog(pendingCorrection.id);
  await loadNextCase();
}

function handleSignIn() {
  reviewer = getElement("name").value.trim();
  for (const storage of [sessionStorage, localStorage]) storage.setItem("reviewer", reviewer);
  if (!getToken()) setToken(getElement("token").value);
  getElement("token").value = "";
  undoStack.length = 0;
  runAction(loadNextCase);
}

function handleKeyDown(event) {
  const key = event.key?.toLowerCase();
  if (event.target === getElement("note") && !event.isComposing && ["enter", "escape"].includes(key)) {
    focusCaseHeading();
    return;
  }
  if (!isSignedIn() || isCorrectionOpen() || !getElement("use-keys").checked) return;
  const isTyping = event.target.matches("input:not([type=checkbox])");
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (isTyping || hasModifier || event.repeat) return;
  if (key === "/") getElement("note").focus();
  else if (Object.hasOwn(BUTTON_ID_BY_KEY, key)) getElement(BUTTON_ID_BY_KEY[key]).click();
  else return;
  event.preventDefault();
}

/** Request a case while none is displayed. A hidden tab leases none, and a 4xx error stays until the next action. */
function pollForCase() {
  if (!pageState.case && !document.hidden && isSignedIn() && !isCorrectionOpen()) {
    runAction(loadNextCase, { keepClientError: true });
  }
}

const actionByButtonId = {
  positive: () => submitVerdict("positive"),
  negative: () => submitVerdict("negative"),
  skip: skipCase,
  undo: undoLastAction,
  restore: restoreSkippedCases,
};
for (const [buttonId, action] of Object.entries(actionByButtonId)) {
  getElement(buttonId).addEventListener("click", ({ detail: clickCount }) => {
    if (clickCount < 2) runAction(action); // a double click must not submit two verdicts
  });
}
getElement("change-reviewer").addEventListener("click", showSignIn);
getElement("use-keys").checked = localStorage.getItem("use-keys") !== "false";
getElement("use-keys").addEventListener("change", ({ target }) => localStorage.setItem("use-keys", target.checked));
addSubmitListener(getElement("sign-in"), handleSignIn);
addSubmitListener(getElement("find"), () => openCase(getElement("find-id").value));
addSubmitListener(getElement("correct"), () => {
  runAction(submitCorrection, { errorElement: getElement("correction-error") });
});
addEventListener("keydown", handleKeyDown);
setInterval(pollForCase, POLL_INTERVAL_MILLISECONDS);

if (reviewer && getToken()) runAction(loadNextCase);
else showSignIn();
