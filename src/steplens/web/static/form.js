/** Forms and the SQL editor. What is typed and not yet sent is in the address too, as `draft`. */

import { el, prose, remarks } from "./dom.js";

/** @param {import("./dom.js").Router} router @returns {Record<string, string>} */
function draftOf(router) {
  try {
    return { ...JSON.parse(router.read("draft")) };
  } catch {
    return {};
  }
}

/** @param {import("./dom.js").Router} router */
function keepDraft(router) {
  return (/** @type {{target: HTMLInputElement}} */ { target }) => {
    const value = target.type === "checkbox" && !target.checked ? "" : target.value;
    router.replace({ draft: JSON.stringify({ ...draftOf(router), [target.name]: value }) });
  };
}

/** @param {string | null} error @param {import("./dom.js").Router} router */
function reason(error, router) {
  return error && el("span", { class: "bad reason", role: "alert" }, ...prose(error, router));
}

/** @param {any} field @param {string} value @returns {HTMLElement[]} */
function controls(
  { name, title, hint, rows, options, suggestions, is_flag, error, ...field },
  value,
) {
  const own = { name, "aria-label": title, "aria-invalid": error && "true" };
  if (rows) return [el("textarea", { ...own, rows: String(rows), spellcheck: "false" }, value)];
  if (is_flag) return [el("input", { ...own, type: "checkbox", value: "true", checked: !!value })];
  /** @param {string} each */
  const option = (each) => el("option", { value: each, selected: each === value }, each || hint);
  if (options.length) {
    const others = options.filter((/** @type {string} */ each) => each !== hint);
    const offered = new Set([
      ...(field.default ? [] : [""]),
      ...others,
      value === hint ? "" : value,
    ]);
    return [el("select", own, ...[...offered].map(option))];
  }
  const list = suggestions.length ? `suggested-${name}` : null;
  const input = el("input", { ...own, value, list, placeholder: hint, autocomplete: "off" });
  return list ? [input, el("datalist", { id: list }, ...suggestions.map(option))] : [input];
}

/** @param {any} block @param {import("./dom.js").Router} router */
export function renderForm(block, router) {
  const draft = draftOf(router);
  const names = block.groups.flatMap((/** @type {any} */ group) =>
    group.fields.map((/** @type {any} */ field) => field.name),
  );
  /** @param {SubmitEvent} event */
  const submit = (event) => {
    event.preventDefault();
    const typed = new FormData(form);
    const values = names.map((/** @type {string} */ name) => [
      name,
      `${typed.get(name) ?? ""}`.trim(),
    ]);
    router.go({ ...Object.fromEntries(values), draft: null });
  };
  /** @param {any} field */
  const labelled = (field) =>
    el(
      "label",
      { class: field.rows ? "wide" : field.error?.length > 40 ? "refused" : null },
      el("span", { class: "dim" }, field.title),
      ...controls(field, String(draft[field.name] ?? field.value)),
      reason(field.error, router),
    );
  const form = el(
    "form",
    { onsubmit: submit, oninput: keepDraft(router) },
    ...block.groups.map((/** @type {any} */ group) =>
      el(
        "div",
        { class: "fields", role: "group", "aria-label": group.title },
        group.title && el("h3", {}, group.title),
        el("div", {}, ...group.fields.map(labelled)),
      ),
    ),
    el(
      "div",
      { class: "bar" },
      el("button", { type: "submit" }, block.action),
      reason(block.error, router),
    ),
  );
  return el("section", { class: "card" }, el("h2", {}, block.title), form);
}

/** @param {any} block @param {import("./dom.js").Router} router */
export function renderEditor(block, router) {
  const submit = () => router.go({ [block.name]: text.value, draft: null });
  const text = el(
    "textarea",
    {
      name: block.name,
      rows: "5",
      spellcheck: "false",
      "aria-label": block.title,
      "aria-invalid": block.error && "true",
      oninput: keepDraft(router),
      onkeydown: (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && submit(),
    },
    String(draftOf(router)[block.name] ?? block.value),
  );
  const run = el("button", { type: "submit", onclick: submit }, "Run");
  const bar = el("div", { class: "bar" }, run, ...remarks(block.lines));
  const title = el("h2", {}, block.title);
  return el("section", { class: "card" }, title, text, reason(block.error, router), bar);
}
