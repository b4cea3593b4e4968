/** A report: the pages and the timeline's excerpts, from the data in its own file. */

import { router as address } from "./address.js";
import { renderBlocks } from "./blocks.js";
import { byId, el, remarks } from "./dom.js";
import { embeddedSource, unpack } from "./embedded.js";
import { dropFigures } from "./figure.js";
import { openTimeline } from "./timeline.js";

/** @typedef {{title: string, detail: string, remarks: string[], packed: string | null, source?: Promise<import("./dom.js").Source>}} Excerpt */

/** @type {{pages: Record<string, any[]>, excerpts: Excerpt[]}} */
const { pages, excerpts } = JSON.parse(byId("data").textContent ?? "");
const pageNames = Object.keys(pages);
if (excerpts.length) pageNames.splice(1, 0, "timeline");
const main = byId("main");
const CAVEAT = "The report holds only this stretch: what is hatched is left out, not idle.";

/** It has no address for a page that needs a server. @type {import("./dom.js").Router} */
const router = {
  ...address,
  href: (link) => ("page" in link && !pageNames.includes(`${link.page}`) ? "" : address.href(link)),
};

/** @type {Promise<void> | undefined} */
let plotlyLoaded;
const loadPlotly = async () =>
  document.head.append(el("script", {}, await unpack(byId("plotly").textContent ?? "")));
let latestRender = 0;
let close = () => {};

/** @param {Node} node */
function setContent(node) {
  close();
  close = () => {};
  dropFigures(main);
  main.replaceChildren(node);
}

/** @param {number} render */
async function showTimeline(render) {
  const excerpt = excerpts[Number(router.read("excerpt"))] ?? excerpts[0];
  const buttons = excerpts.map((each, at) =>
    el(
      "button",
      {
        type: "button",
        "aria-pressed": String(each === excerpt),
        onclick: () => router.go({ page: "timeline", excerpt: at }),
      },
      el("b", {}, each.title),
      `: ${each.detail}`,
    ),
  );
  const omissions = remarks([[...(excerpt.packed ? [CAVEAT] : []), ...excerpt.remarks].join(" ")]);
  const choice = el("div", { class: "excerpts" }, el("div", { class: "bar" }, ...buttons));
  choice.append(...omissions);
  if (!excerpt.packed) return setContent(choice);
  excerpt.source ??= embeddedSource(excerpt.packed);
  const timeline = await openTimeline(await excerpt.source, router, window);
  if (render !== latestRender) return;
  setContent(el("div", { class: "report-timeline" }, choice, timeline.node));
  close = timeline.close;
  await timeline.start();
}

async function show() {
  const render = ++latestRender;
  const current = pageNames.find((name) => name === router.read("page")) ?? pageNames[0];
  byId("pages").replaceChildren(
    ...pageNames.map((page) =>
      el(
        "a",
        { href: router.href({ page }), "aria-current": page === current ? "page" : null },
        page,
      ),
    ),
  );
  main.ariaBusy = "true";
  try {
    if (current === "timeline") await showTimeline(render);
    else {
      plotlyLoaded ??= loadPlotly();
      await plotlyLoaded;
      if (render === latestRender) setContent(renderBlocks(pages[current], router));
    }
  } catch (error) {
    const lines = [/** @type {Error} */ (error).message];
    setContent(renderBlocks([{ type: "empty", text: "This cannot be shown", lines }], router));
  }
  if (render === latestRender) main.ariaBusy = "false";
}

addEventListener("hashchange", show);
show();
