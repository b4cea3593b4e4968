/** Lays out the blocks that `pages/blocks.py` describes. */

import { el, linkTo, noteLines, prose, remarks } from "./dom.js";
import { dropFigures, renderFigure } from "./figure.js";
import { renderEditor, renderForm } from "./form.js";
import { renderTable } from "./table.js";

/** @typedef {import("./dom.js").Router} Router */

const MAX_BUTTONS = 6;
/** What each node was made from. @type {WeakMap<Element, string>} */
const sources = new WeakMap();

/** The lines, notes and link that go under a block's title. @param {any} block @param {Router} router */
function explanation({ lines, notes, action }, router) {
  const link =
    action && router.href(action[1]) && el("p", {}, linkTo(router, action[1], action[0]));
  return [...remarks(lines, router), ...noteLines(notes, router), link];
}

/** @param {any} block @param {...(Node | null)} content */
function card(block, ...content) {
  return el("section", { class: "card" }, el("h2", {}, block.title), ...content);
}

/** @param {any} item @param {Router} router */
function finding(item, router) {
  const page = item.link?.page;
  const text = page === "timeline" ? "See it on the timeline" : `See it on the ${page} page`;
  return el(
    "div",
    { class: "finding" },
    el("div", { class: "gain" }, item.gain, ...remarks(item.share ? [item.share] : [])),
    el(
      "div",
      {},
      el("h3", {}, item.text),
      ...remarks(item.lines, router),
      el("p", {}, el("b", {}, "Fix: "), ...prose(item.fix, router)),
      item.link && router.href(item.link) && linkTo(router, item.link, text),
    ),
  );
}

/** @param {any} block @param {Router} router */
function choice(block, router) {
  const cleared = Object.fromEntries(block.resets.map((/** @type {string} */ key) => [key, null]));
  /** @param {string} value */
  const choose = (value) => router.go({ ...cleared, [block.name]: value });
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
      !options.some(([value]) => value === block.value) && el("option", { value: "" }, "Choose…"),
      ...options.map(([value, text]) =>
        el("option", { value, selected: value === block.value }, text),
      ),
    ),
  ];
  const controls = block.as_menu || options.length > MAX_BUTTONS ? menu() : buttons();
  return el("div", { class: "bar" }, el("span", { class: "dim" }, block.title), ...controls);
}

/** @param {{items: any[]}} block @param {Router} router */
function trail({ items }, router) {
  const steps = items.flatMap(({ text, link }, at) =>
    at < items.length - 1
      ? [linkTo(router, link, text), el("span", { class: "dim" }, "›")]
      : [el("b", {}, text)],
  );
  return el("div", { class: "bar trail" }, ...steps);
}

/** @type {Record<string, (block: any, router: Router, id: string) => HTMLElement>} */
const RENDERERS = {
  headline: (block, router) =>
    el(
      "div",
      {},
      el("h1", { class: block.tone }, ...prose(block.text, router)),
      ...explanation(block, router),
    ),
  empty: (block, router) =>
    el(
      "section",
      { class: "card empty" },
      el("h2", { class: block.tone }, block.text),
      ...explanation(block, router),
    ),
  list: (block, router) =>
    card(
      block,
      el(
        "ul",
        {},
        ...block.lines.map((/** @type {string} */ line) => el("li", {}, ...prose(line, router))),
      ),
    ),
  warnings: (block, router) => el("div", { class: "banner" }, ...noteLines(block.notes, router)),
  notes: (block, router) => card(block, ...noteLines(block.notes, router)),
  figure: (block, router, id) =>
    card(block, ...explanation(block, router), renderFigure(block, router, id)),
  findings: (block, router) =>
    card(
      block,
      ...explanation(block, router),
      ...block.items.map((/** @type {any} */ item) => finding(item, router)),
    ),
  later: (block, router, id) =>
    el(
      "section",
      { class: "card", "data-section": block.section, "data-place": id },
      el("h2", {}, block.title),
      ...explanation(block, router),
      ...(block.items ?? []).map((/** @type {any} */ item) => finding(item, router)),
    ),
  code: (block) => card(block, el("pre", {}, block.lines.join("\n"))),
  form: renderForm,
  editor: renderEditor,
  table: renderTable,
  choice,
  trail,
};

/**
 * Makes `parent` show these blocks, and leaves alone each that it already shows.
 * @param {Element} parent @param {any[]} blocks @param {Router} router
 * @param {string} [prefix] With a block's place, this names its state in the address.
 */
export function updateBlocks(parent, blocks, router, prefix = "") {
  const shown = [...parent.children];
  // A banner comes and goes, and must not move the others' state.
  const first = blocks[0]?.type === "warnings" ? 1 : 0;
  for (const [at, block] of blocks.entries()) {
    const old = shown[at];
    const source = JSON.stringify(block);
    if (old && sources.get(old) === source) continue;
    const node = RENDERERS[block.type](block, router, `${prefix}${at - first}`);
    node.classList.toggle("half", Boolean(block.half));
    sources.set(node, source);
    const scrolled = old?.querySelector(".scroll")?.scrollTop;
    if (old) dropFigures(old);
    if (old) old.replaceWith(node);
    else parent.append(node);
    if (scrolled) node.querySelector(".scroll")?.scrollTo(0, scrolled);
  }
  for (const old of shown.slice(blocks.length)) {
    dropFigures(old);
    old.remove();
  }
}

/** @param {any[]} blocks @param {Router} router @param {string} [prefix] */
export function renderBlocks(blocks, router, prefix) {
  const parent = el("div", { class: "blocks" });
  updateBlocks(parent, blocks, router, prefix);
  return parent;
}
