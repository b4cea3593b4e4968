/** Shows the page that the address names, and keeps it in step with the files. */

import { fetchJson, request, router } from "./address.js";
import { renderBlocks, updateBlocks } from "./blocks.js";
import { byId, el, keepingFocus } from "./dom.js";
import { dropFigures } from "./figure.js";
import { formatBytes } from "./format.js";
import {
  currentPage,
  drawHeader,
  drawRunMenu,
  loadTabs,
  PAGES_WITHOUT_A_RUN,
  showRefusal,
  startHeader,
} from "./header.js";
import { library, listRuns, runList, runsInView, runTitle } from "./library.js";
import { openTimeline } from "./timeline.js";

const QUICK_POLL_MS = 500;
const SLOW_POLL_MS = 2000;
const main = byId("main");

let latestRender = 0;
let isSubmitted = false;
let close = () => {};
/** The versions of the runs that are shown, or null while waiting for them. @type {string | null} */
let shownVersions = null;
/** The last block or blocks of the list of runs. @type {any[]} */
let checkpointList = [];
/** @type {number | undefined} */
let polling;

const versions = () => String(runsInView().map((run) => run.version));
const beingWritten = () => runsInView().find((run) => run.state === "writing");
const restoreScroll = () => main.scrollTo(0, Number(router.read("top")));

/** @param {Node} node */
function setContent(node) {
  close();
  close = () => {};
  dropFigures(main);
  keepingFocus(main, () => main.replaceChildren(node));
  restoreScroll();
}

/** @param {any[]} blocks */
const setBlocks = (blocks) => setContent(renderBlocks(blocks, router));

/** Replaces only the blocks that have changed. @param {any[]} blocks */
function refreshBlocks(blocks) {
  const shown = main.querySelector(":scope > .blocks");
  if (shown) keepingFocus(main, () => updateBlocks(shown, blocks, router));
  else setBlocks(blocks);
}

/** @param {string} text @param {string} line @param {object} [more] */
const notice = (text, line, more) => ({ type: "empty", text, lines: [line], ...more });

/** @param {any} run */
function writingNotice(run) {
  const line = `${formatBytes(run.bytes)} so far. It opens here when it is whole.`;
  const action = ["Show what is there now", { partial: 1 }];
  return [notice(`${runTitle(run.name)} is still being written`, line, { action })];
}

/** Says above the page that its run is not whole. */
function drawStatus() {
  const isOfRun = shownVersions !== null && !PAGES_WITHOUT_A_RUN.includes(currentPage());
  const run = beingWritten() ?? runsInView().find((each) => each.state === "incomplete");
  const cause =
    run?.state === "writing" ? "is still being written" : "has a file that is cut short";
  byId("status").textContent =
    isOfRun && run
      ? `${runTitle(run.name)} ${cause}, so this is only a part of it. The page refreshes when it is whole.`
      : "";
}

function olderRunMenu() {
  const others = library.rows.filter((row) => row.name !== router.read("run") && !row.monitored);
  /** @param {string} below */
  const choose = (below) => {
    const { search, critical } = request();
    router.go({ page: "timeline", below, search: search ?? null, critical: critical ?? null });
  };
  const menu = el(
    "select",
    { "aria-label": "Run to show below", onchange: (event) => choose(event.target.value) },
    el("option", { value: "" }, router.read("below") ? "No run below" : "Show another run below…"),
    ...others.map(({ name }) =>
      el("option", { value: name, selected: name === router.read("below") }, runTitle(name)),
    ),
  );
  return others.length ? [menu] : [];
}

/** @param {() => boolean} isCurrent */
async function showTimeline(isCurrent) {
  const keys = ["run", "step_marker", "below", "align", "old_align"];
  const runs = Object.fromEntries(keys.map((key) => [key, router.read(key)]));
  /** @type {import("./dom.js").Source} */
  const source = (route, more) => fetchJson(`timeline/${route}`, { ...runs, ...more });
  const timeline = await openTimeline(source, router, window);
  if (!isCurrent()) return;
  timeline.bar.append(...olderRunMenu());
  setContent(timeline.node);
  close = timeline.close;
  await timeline.start();
}

/** Fills the page's placeholders, from the top. @param {() => boolean} isCurrent */
async function fillSections(isCurrent) {
  const asked = request();
  for (const holder of main.querySelectorAll("[data-section]")) {
    const { section, place } = /** @type {HTMLElement} */ (holder).dataset;
    const { blocks } = await fetchJson(`pages/${section}`, asked).catch((error) => ({
      blocks: [notice("This cannot be shown", error.message, { tone: "bad" })],
    }));
    if (!isCurrent()) return;
    const top = Number(router.read("top"));
    holder.replaceWith(...renderBlocks(blocks, router, `${place}.`).children);
    if (main.scrollTop < top) restoreScroll();
  }
}

/** @param {() => boolean} isCurrent */
async function showPage(isCurrent) {
  const page = currentPage();
  if (page === "runs") {
    setBlocks([...runList(), ...checkpointList]);
    checkpointList = (await fetchJson("pages/checkpoint_list")).blocks;
    if (isCurrent()) refreshBlocks([...runList(), ...checkpointList]);
    return;
  }
  // A monitor's log has its pages even before it has a step.
  if (page === "live") loadTabs().catch(() => {});
  else if (!PAGES_WITHOUT_A_RUN.includes(page)) await loadTabs();
  if (!isCurrent()) return;
  if (page === "timeline") return showTimeline(isCurrent);
  const { blocks } = await fetchJson(`pages/${encodeURIComponent(page)}`, request());
  if (!isCurrent()) return;
  setBlocks(blocks);
  /** @type {HTMLElement | null} */ (main.querySelector("[aria-invalid=true]"))?.focus();
  // A long form would hide its own answer.
  if (isSubmitted) main.querySelector(":has(> form) + div")?.scrollIntoView({ block: "nearest" });
  isSubmitted = false;
  fillSections(isCurrent);
}

async function show() {
  const render = ++latestRender;
  const isCurrent = () => render === latestRender;
  // A view that is on its way out must not write its state into the next one's address.
  close();
  drawHeader();
  pollIn(QUICK_POLL_MS);
  const isOfRun = !PAGES_WITHOUT_A_RUN.includes(currentPage());
  const awaited = isOfRun && !router.read("partial") && beingWritten();
  shownVersions = awaited ? null : versions();
  drawStatus();
  main.ariaBusy = "true";
  try {
    if (awaited) setBlocks(writingNotice(awaited));
    else await showPage(isCurrent);
  } catch (/** @type {any} */ error) {
    if (!isCurrent()) return;
    const action = error.field && ["Clear it", { [error.field]: null }];
    setBlocks([notice("This cannot be shown", error.message, { tone: "bad", action })]);
    if (error.field) showRefusal(error);
  }
  if (isCurrent()) main.ariaBusy = "false";
}

async function refreshLive() {
  const render = latestRender;
  const { blocks } = await fetchJson("pages/live", request()).catch((error) => ({
    blocks: [notice("This is no longer live", error.message, { tone: "bad" })],
  }));
  if (render === latestRender) refreshBlocks(blocks);
}

/** @param {any} run */
function showProgress(run) {
  const line = `${formatBytes(run.bytes)}. This is done once; the next time it opens from the cache.`;
  const waiting = renderBlocks([notice(`Reading ${runTitle(run.name)}`, line)], router);
  const bar = el("progress", { value: String(run.read_share), "aria-label": "Read so far" });
  waiting.firstElementChild?.append(bar);
  setContent(waiting);
}

/** @param {number} ms */
function pollIn(ms) {
  clearTimeout(polling);
  polling = setTimeout(poll, ms);
}

/** Notices new files, and shows how far a run has been read. */
async function poll() {
  const hasChanged = !document.hidden && (await listRuns().catch(() => false));
  const isBusy = main.ariaBusy === "true";
  const page = currentPage();
  const reading = runsInView().find((run) => run.state === "reading");
  const written = beingWritten();
  pollIn(isBusy || written ? QUICK_POLL_MS : SLOW_POLL_MS);
  if (document.hidden) return;
  if (hasChanged) drawRunMenu();
  drawStatus();
  if (page === "runs" && hasChanged) refreshBlocks([...runList(), ...checkpointList]);
  else if (PAGES_WITHOUT_A_RUN.includes(page)) return;
  else if (isBusy && reading) showProgress(reading);
  else if (page === "live" && !isBusy) refreshLive();
  else if (written && shownVersions === null) refreshBlocks(writingNotice(written));
  else if (!written && shownVersions !== versions() && !runsInView()[0]?.monitored) {
    router.replace({ partial: null });
    show();
  }
}

startHeader();
addEventListener("hashchange", show);
main.addEventListener("submit", () => {
  isSubmitted = true;
});
main.addEventListener("scrollend", () => {
  const isWhole = main.ariaBusy === "false" && !main.querySelector("[data-section]");
  if (isWhole) router.replace({ top: Math.round(main.scrollTop) || null });
});

// The server has put the token in a cookie, and it should not travel with a pasted link.
if (location.search) history.replaceState(null, "", location.pathname + location.hash);
try {
  await listRuns();
  const only =
    library.rows.find((row) => row.monitored && row.name === ".") ??
    (library.rows.length === 1 && library.rows[0]);
  if (only && !location.hash) router.replace({ run: only.name });
  await show();
} catch (/** @type {any} */ error) {
  setBlocks([notice("The runs cannot be listed", error.message, { tone: "bad" })]);
}
