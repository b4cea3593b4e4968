import { el } from "./dom.js";

/** @param {any} field @returns {HTMLElement[]} */
function controls({ name, value, hint, rows, options, suggestions }) {
  if (rows) return [el("textarea", { name, rows: String(rows), spellcheck: "false" }, value)];
  /** @param {string} each */
  const option = (each) => el("option", { value: each, selected: each === value }, each || hint);
  if (options) return [el("select", { name }, ...options.map(option))];
  const list = suggestions && `suggested-${name}`;
  const input = el("input", { name, value, list, placeholder: hint, autocomplete: "off" });
  return list ? [input, el("datalist", { id: list }, ...suggestions.map(option))] : [input];
}

/** @param {any} block @param {import("./dom.js").Router} router */
export function renderForm(block, router) {
  /** @param {SubmitEvent} event */
  const submit = (event) => {
    event.preventDefault();
    const entries = [...new FormData(form)].map(([name, value]) => [name, String(value).trim()]);
    router.go(Object.fromEntries(entries));
  };
  const form = el(
    "form",
    { onsubmit: submit },
    ...block.fields.map((/** @type {any} */ field) =>
      el(
        "label",
        { class: field.rows ? "wide" : null },
        el("span", { class: "dim" }, field.title),
        ...controls(field),
      ),
    ),
    el("button", { type: "submit" }, block.action),
  );
  return el("section", { class: "card" }, el("h2", {}, block.title), form);
}
