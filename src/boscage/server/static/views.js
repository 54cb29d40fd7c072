// Rendering of the review page's data. Each exported `render` function returns an array of elements.

import { createElement } from "./common.js";

const DECISION_DESCRIPTIONS = { clear: "cleared it", review: "sent it to review", flag: "flagged it" };
const MAX_BAR_WIDTH_PERCENT = 50; // a bar starts at the centre of its track
const dateTimeFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export const formatScore = (score) => (score === null ? "none" : String(Number(score.toPrecision(3))));

/** Wrap user data in `<bdi>`, so that right-to-left text cannot reorder its surroundings. */
const renderText = (text, className) => createElement("bdi", className, text);
const renderBadge = (verdict) => createElement("span", `badge ${verdict}`, verdict);

function renderDefinition(term, definition) {
  return createElement("div", "", createElement("dt", "", term), createElement("dd", "", definition));
}

function renderValueList(heading, className, values) {
  if (!values.length) return [];
  const list = createElement("dl", className);
  for (const { column, value } of values) {
    const definition = value === null ? createElement("i", "muted", "missing") : renderText(value);
    list.append(renderDefinition(renderText(column), definition));
  }
  return [createElement("h3", "", heading), list];
}

export function renderCaseValues({ values }) {
  const keyValues = values.filter((value) => value.is_key);
  return [
    ...renderValueList("Columns that weigh most", "key-values", keyValues),
    ...renderValueList("All values", "values", values),
  ];
}

/** Render `shapValues`, an object keyed by column, as a diverging bar chart in order of decreasing magnitude. */
function renderShapValues(shapValues) {
  const entries = Object.entries(shapValues).sort(([, first], [, second]) => Math.abs(second) - Math.abs(first));
  if (!entries.length) return [];
  const maxMagnitude = Math.abs(entries[0][1]);
  const items = entries.map(([column, shapValue]) => {
    const magnitude = Math.abs(shapValue);
    const bar = createElement("span", `bar ${shapValue > 0 ? "positive" : "negative"}`);
    bar.style.width = `${MAX_BAR_WIDTH_PERCENT * (magnitude / maxMagnitude)}%`;
    const label = createElement("span", "numeric", `${shapValue > 0 ? "+" : "−"}${magnitude.toFixed(2)}`);
    return createElement("li", "", renderText(column, "truncated"), createElement("span", "track", bar), label);
  });
  return [createElement("h3", "", "Towards negative or positive"), createElement("ul", "shap-values", ...items)];
}

/** Render a verdict record with the model's output, or a placeholder if `record` is undefined. */
export function renderLastVerdict(record) {
  if (!record) {
    return [createElement("p", "muted", "The model's stage and score show here once you have given a verdict.")];
  }
  return [
    createElement("p", "verdict-row", renderText(record.id, "truncated"), renderBadge(record.verdict)),
    createElement(
      "dl",
      "model-output",
      renderDefinition("The model", renderText(DECISION_DESCRIPTIONS[record.decision])),
      renderDefinition("Stage", renderText(record.stage)),
      renderDefinition("Score", renderText(formatScore(record.score))),
      renderDefinition("Version", renderText(record.version)),
    ),
    ...renderShapValues(record.reasons),
  ];
}

/** Render a button for each verdict record. A click calls `openCase` with the case's ID. */
export function renderRecentVerdicts(records, openCase) {
  return records.map(({ id, verdict }) => {
    const button = createElement("button", "plain verdict-row", renderText(id, "truncated"), renderBadge(verdict));
    button.title = "See or correct";
    button.addEventListener("click", () => openCase(id));
    return createElement("li", "", button);
  });
}

export function renderHistory(records) {
  return records.map(({ verdict, reviewer, decided_at: decidedAt, note }) => {
    const time = createElement("span", "muted", dateTimeFormat.format(new Date(decidedAt)));
    return createElement("li", "", renderBadge(verdict), renderText(reviewer), time, renderText(note));
  });
}
