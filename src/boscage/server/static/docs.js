// The API documentation page. It renders the server's OpenAPI document, with a request form for each route.

import { addSubmitListener, createElement, createTokenStore, fetchJson, getElement, sendRequest } from "./common.js";

const { getToken, setToken } = createTokenStore("token");
let openApiDocument;

function resolveSchema(schema) {
  return schema.$ref ? openApiDocument.components.schemas[schema.$ref.split("/").pop()] : schema;
}

function formatType(schemaOrReference) {
  const schema = resolveSchema(schemaOrReference);
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" or ");
  if (schema.anyOf) return schema.anyOf.map(formatType).join(" or ");
  if (schema.items) return `list of (${formatType(schema.items)})`;
  return [schema.type ?? "any"].flat().join(" or ");
}

/** Render a schema's fields as a nested list. Return an empty string if it has none. */
function renderFields(schemaOrReference) {
  const schema = resolveSchema(schemaOrReference);
  if (schema.items || schema.anyOf) return renderFields(schema.items ?? schema.anyOf[0]);
  const fields = Object.entries(schema.properties ?? schema.prefixItems ?? {});
  if (!fields.length) return "";
  const list = createElement("ul", "fields");
  for (const [name, field] of fields) {
    const description = resolveSchema(field).description ?? resolveSchema(field.items ?? {}).description;
    const annotation = createElement("span", "muted", formatType(field), description ? `. ${description}` : "");
    list.append(createElement("li", "", createElement("code", "", name), annotation, renderFields(field)));
  }
  return list;
}

/** Render a form that sends a request to `path`, with an input per query parameter and an editor for the body. */
function renderRequestForm(path, parameters, requestBody) {
  const form = createElement("form", "");
  for (const { name } of parameters) {
    const input = Object.assign(createElement("input"), { name });
    form.append(createElement("label", "", name, input));
  }
  let bodyEditor;
  if (requestBody) {
    bodyEditor = Object.assign(createElement("textarea"), { rows: 7, ariaLabel: "Body", spellcheck: false });
    bodyEditor.value = JSON.stringify(requestBody.example ?? resolveSchema(requestBody.schema).examples[0], null, 2);
    form.append(bodyEditor);
  }
  const output = Object.assign(createElement("pre"), { role: "status" });
  form.append(createElement("button", "primary", "Send"), output);
  addSubmitListener(form, async () => {
    try {
      const query = new URLSearchParams(new FormData(form));
      const response = await sendRequest(getToken(), `${path}?${query}`, bodyEditor?.value);
      output.textContent = `${response.status}\n${JSON.stringify(await response.json(), null, 2)}`;
    } catch (error) {
      output.textContent = error.message;
    }
  });
  return form;
}

function renderSection(heading, content) {
  return content ? [createElement("h3", "", heading), content] : [];
}

function renderOperation(path, method, operation) {
  const requestBody = operation.requestBody?.content["application/json"];
  const responseSchema = operation.responses[200].content["application/json"].schema;
  const summary = createElement(
    "summary",
    "",
    createElement("span", "method", method.toUpperCase()),
    createElement("code", "", path),
    createElement("span", "muted", operation.description),
  );
  return createElement(
    "details",
    "card",
    summary,
    ...renderSection("Request", requestBody && renderFields(requestBody.schema)),
    ...renderSection("Response", renderFields(responseSchema)),
    ...renderSection("Try it", renderRequestForm(path, operation.parameters ?? [], requestBody)),
  );
}

/** Fetch and render the OpenAPI document, or show the sign-in form if that fails. */
async function loadDocumentation() {
  try {
    openApiDocument = await fetchJson(getToken(), "/openapi.json");
  } catch (error) {
    getElement("error").textContent = getToken() ? error.message : "";
    getElement("sign-in").hidden = false;
    return;
  }
  const operations = Object.entries(openApiDocument.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => renderOperation(path, method, operation)),
  );
  getElement("operations").replaceChildren(...operations);
  getElement("error").textContent = "";
  getElement("sign-in").hidden = true;
  getElement("reference").hidden = false;
}

addSubmitListener(getElement("sign-in"), () => {
  setToken(getElement("token").value);
  loadDocumentation();
});
loadDocumentation();
