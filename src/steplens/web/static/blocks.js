import { el, remarks } from "./dom.js";
import { renderFigure } from "./figure.js";
import { renderForm } from "./form.js";
import { renderTable } from "./table.js";

/** @typedef {import("./dom.js").Router} Router */

const MAX_BUTTONS = 6;

/** @param {any} block @param {...(Node | null)} content */
function card(block, ...content) {
  return el("section", { class: "card" }, el("h2", {}, block.title), ...content);
}

/** @param {any} item @param {Router} router */
function finding(item, router) {
  const link = item.link && el("a", { href: router.href(item.link) }, "See it on the timeline");
  return el(
    "div",
    { class: "finding" },
    el("div", { class: "gain" }, item.gain, ...remarks(item.share ? [item.share] : [])),
    el(
      "div",
      {},
      el("h3", {}, item.text),
      ...remarks(item.lines),
      el("p", {}, el("b", {}, "Fix: "), item.fix),
      link,
    ),
  );
}

/** @param {any} block @param {Router} router */
function choice(block, router) {
  /** @param {string} value */
  const choose = (value) => router.go({ [block.resets ?? block.name]: null, [block.name]: value });
  /** @type {[string, string][]} */
  const options = block.options;
  const buttons = () =>
    options.map(([value, text]) =>
      el(
        "button",
        {
          type: "button",
          "aria-pressed": String(value === block.value),
          onclick: () => choose(value),
        },
        text,
      ),
    );
  const menu = () => [
    el(
      "select",
      { "aria-label": block.title, onchange: (event) => choose(event.target.value) },
      block.value === null && el("option", { value: "" }, "Choose…"),
      ...options.map(([value, text]) =>
        el("option", { value, selected: value === block.value }, text),
      ),
    ),
  ];
  const controls = block.as_menu || options.length > MAX_BUTTONS ? menu() : buttons();
  return el("div", { class: "bar" }, el("span", { class: "dim" }, block.title), ...controls);
}

/** @param {any} block @param {Router} router */
function editor(block, router) {
  const submit = () => router.go({ [block.name]: text.value });
  const text = el(
    "textarea",
    {
      rows: "5",
      spellcheck: "false",
      "aria-label": block.title,
      onkeydown: (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && submit(),
    },
    block.value,
  );
  const run = el("button", { type: "button", onclick: submit }, "Run");
  return card(block, text, el("div", { class: "bar" }, run, ...remarks(block.lines)));
}

/** @type {Record<string, (block: any, router: Router, id: string) => HTMLElement>} */
const RENDERERS = {
  headline: (block) =>
    el("div", {}, el("h1", { class: block.tone }, block.text), ...remarks(block.lines)),
  empty: (block) =>
    el(
      "section",
      { class: "card empty" },
      el("h2", { class: block.tone }, block.text),
      ...remarks(block.lines),
    ),
  list: (block) =>
    card(
      block,
      el("ul", {}, ...block.lines.map((/** @type {string} */ line) => el("li", {}, line))),
    ),
  notes: (block) =>
    card(
      block,
      el(
        "ul",
        {},
        ...block.items.map((/** @type {any} */ note) =>
          el("li", { class: note.level === "warning" ? "warning" : "dim" }, note.text),
        ),
      ),
    ),
  figure: (block, router) => card(block, ...remarks(block.lines), renderFigure(block, router)),
  findings: (block, router) =>
    card(
      block,
      ...remarks(block.lines),
      ...block.items.map((/** @type {any} */ item) => finding(item, router)),
    ),
  code: (block) => card(block, el("pre", {}, block.lines.join("\n"))),
  form: renderForm,
  table: renderTable,
  choice,
  editor,
};

/** @param {any[]} blocks @param {Router} router */
export function renderBlocks(blocks, router) {
  const nodes = blocks.map((block, at) => {
    const node = RENDERERS[block.type](block, router, String(at));
    node.classList.toggle("half", Boolean(block.half));
    return node;
  });
  return el("div", { class: "blocks" }, ...nodes);
}
