// Helpers shared by both pages. Data enters the DOM only through `createElement` and `textContent`, so it is never
// parsed as markup.

export const getElement = (id) => document.getElementById(id);

/** Create an element. A string in `children` becomes a text node. */
export function createElement(tagName, className, ...children) {
  const element = document.createElement(tagName);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

/** Call `handleSubmit` in place of the default action of the form `form`. */
export function addSubmitListener(form, handleSubmit) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    handleSubmit();
  });
}

/**
 * Return accessors for a token in `sessionStorage[storageKey]`, which is private to this tab.
 *
 * A link carries the token in its URL fragment, which browsers do not send to the server.
 */
export function createTokenStore(storageKey) {
  const readFragmentToken = () => new URLSearchParams(location.hash.slice(1)).get("token");
  const fragmentToken = readFragmentToken();
  if (fragmentToken) {
    sessionStorage.setItem(storageKey, fragmentToken);
    history.replaceState(null, "", location.pathname);
  }
  addEventListener("hashchange", () => {
    if (readFragmentToken()) location.reload();
  });
  return {
    getToken: () => sessionStorage.getItem(storageKey) ?? "",
    setToken: (tokenOrLink) => sessionStorage.setItem(storageKey, tokenOrLink.trim().split("#token=").pop()),
  };
}

/** POST the string `body` to `path`, or GET `path` if `body` is undefined. Return the response, whatever its status. */
export async function sendRequest(token, path, body) {
  const headers = { Authorization: `Bearer ${encodeURIComponent(token)}`, "Content-Type": "application/json" };
  try {
    return await fetch(path, { method: body === undefined ? "GET" : "POST", headers, body });
  } catch {
    throw new Error("The server does not answer. Try again once it is running.");
  }
}

/** Send `payload` as JSON and return the parsed response. On failure, throw the server's message with its `status`. */
export async function fetchJson(token, path, payload) {
  const response = await sendRequest(token, path, payload && JSON.stringify(payload));
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({}));
  const error = new Error(detail ?? `The server failed (${response.status}).`);
  error.status = response.status;
  throw error;
}
