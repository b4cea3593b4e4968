/** The timeline: its tracks, its selection and range, and its keys. It uses no global state. */

import { el, noteLines } from "./dom.js";
import { listenForKeys, showKeys } from "./keys.js";
import { RULER } from "./paint.js";
import { alignment, eventDetails, hints, rangeTotals } from "./panel.js";
import { attachPointer } from "./pointer.js";
import { LANE, Rows } from "./rows.js";
import { openSearch } from "./search.js";
import { Viewport } from "./viewport.js";

const STEP_PIXELS = 120;
const ZOOM = 1.5;
const MAX_CAPTURES_IN_TOTALS = 64;
/** An instant is framed as if it were this long. */
const INSTANT_NS = 200_000;

/** @param {number} rank @param {string} ranks A list such as 3, 0,4-7 or 10-. */
function isChosen(rank, ranks) {
  // Helpers have negative numbers, and are shown unless ranks are chosen.
  if (rank < 0) return !ranks;
  return ranks.split(",").some((text) => {
    const [first, last = first] = text.split("-");
    return rank >= Number(first) && (last === "" || rank <= Number(last));
  });
}

/**
 * Makes a timeline. Put its `node` in a parent that has a height, then call `start`.
 * @param {import("./dom.js").Source} source
 * @param {import("./dom.js").Router} router Holds all of its state.
 * @param {EventTarget} [keyboard] Where it listens for keys. Default: its own node.
 */
export async function openTimeline(source, router, keyboard) {
  /** @type {{parts: import("./rows.js").Part[], warnings?: string[], aligned?: import("./panel.js").AlignedStep[], has_path?: boolean, held?: number[]}} */
  const { parts, warnings = [], aligned, has_path = true, held } = await source("layout");
  /** @param {string} key */
  const numbers = (key) => router.read(key).split(":").filter(Boolean).map(Number);
  const shown = [...parts.keys()].filter((at) => isChosen(parts[at].rank, router.read("rank")));
  if (!shown.length) throw new Error(`There is no rank ${router.read("rank")} in this run.`);
  const toggled = new Set(router.read("toggled").split(",").filter(Boolean));
  const rows = new Rows(parts, new Set(shown), toggled, aligned?.[0].start_ns);
  const canvas = el("canvas", { tabindex: "0", "aria-label": "Timeline" });
  const tip = el("div", { class: "tip", hidden: true });
  const [details, totals] = ["details", "totals"].map((name) => el("div", { class: name }));
  const panel = el("div", { class: "panel" }, details, totals);
  const pathRemark = el("span", { class: "dim" });
  const fail = (/** @type {Error} */ error) =>
    details.replaceChildren(el("p", { class: "bad" }, error.message));
  const view = new Viewport(canvas, source, router, rows, fail, pathRemark);
  const { scene } = view;
  scene.held = held;
  /** Where each capture's steps lie. @type {Map<number, number[]>} */
  const extents = new Map();
  /** @param {number} part */
  const extentOf = (part) => extents.get(part) ?? [parts[part].start_ns, parts[part].end_ns];
  let latestSelection = 0;

  async function loadOpenParts() {
    const missing = rows.shown.filter((at) => rows.isPartOpen(at) && !parts[at].tracks);
    await Promise.all(
      missing.map(async (part) => {
        const { tracks, remark, start_ns, end_ns } = await source("tracks", { part });
        parts[part].tracks = tracks;
        parts[part].remark = [parts[part].remark, remark].filter(Boolean).join("; ");
        extents.set(part, [start_ns, end_ns]);
      }),
    );
    rows.arrange();
  }

  /** Frames the first open capture and those that ran beside it. Others may lie hours away. */
  function showAll() {
    const open = rows.shown.filter((at) => rows.isPartOpen(at));
    const [start, end] = extentOf(open[0] ?? rows.shown[0]);
    const reach = end - start;
    const near = open.map(extentOf).filter(([a, b]) => a <= end + reach && b >= start - reach);
    const times = [start, end, ...near.flat()];
    view.frameOn(Math.min(...times), Math.max(...times) - Math.min(...times), 0.01);
  }

  /** @param {number} part @param {number[] | null} [place] */
  async function reveal(part, place) {
    if (!rows.shown.includes(part)) rows.shown.push(part);
    if (!rows.isPartOpen(part)) rows.toggle(String(part));
    await loadOpenParts();
    if (place) rows.unfold(part, place);
    const y = (place ? rows.yOf(part, place) : rows.find(String(part))?.y) ?? 0;
    const room = canvas.clientHeight - RULER;
    const top = rows.find(String(part))?.y ?? 0;
    // The device's tracks are what a host event is judged against, so they stay in view if they can.
    if (y < scene.scroll || y + 2 * LANE > scene.scroll + room)
      scene.scroll = Math.max(top, y + 3 * LANE - room);
  }

  /** @param {number} part @param {number} event @param {boolean} [reframe] Whether the view moves to it. */
  async function select(part, event, reframe) {
    const asked = ++latestSelection;
    const found = await source("event", { part, event });
    if (view.isClosed || asked !== latestSelection) return;
    const { rank, capture, is_old } = parts[part];
    scene.selection = { ...found, part };
    router.replace({ event: `${rank}:${capture}:${event}${is_old ? ":1" : ""}` });
    details.replaceChildren(
      ...eventDetails(found, (other) => select(part, other, true).catch(fail)),
    );
    if (!reframe) return view.draw();
    await reveal(part, found.place);
    const length = Math.max(found.duration_ns || INSTANT_NS, 1000);
    // Near either end of a capture, the room goes to the other side.
    const after = Math.max(parts[part].end_ns - found.start_ns - length, length / 4);
    const before = Math.min(
      Math.max(2 * length, 4 * length - after),
      Math.max(found.start_ns - parts[part].start_ns, length / 4),
    );
    view.show(found.start_ns - before, found.start_ns - before + 5 * length);
  }

  /** @param {number[]} range */
  async function mark(range) {
    const start = Math.floor(range[0]);
    const end = Math.ceil(range[1]);
    scene.range = [start, end];
    router.replace({ range: `${start}:${end}` });
    view.draw();
    const open = rows.shown.filter((at) => {
      const times = [...extentOf(at), parts[at].start_ns, parts[at].end_ns];
      return rows.isPartOpen(at) && Math.min(...times) < end && Math.max(...times) > start;
    });
    if (!scene.selection) details.replaceChildren();
    if (!open.length || start === end)
      return totals.replaceChildren(el("p", { class: "dim" }, "No open rank ran in this range."));
    const summed = open.slice(0, MAX_CAPTURES_IN_TOTALS);
    const found = await source("totals", { start, end, parts: summed.join(",") });
    if (String(scene.range) !== String([start, end])) return;
    totals.replaceChildren(rangeTotals(found, end - start, summed.length, open.length, router));
  }

  function clear() {
    scene.selection = scene.range = null;
    router.replace({ event: null, range: null, sortrange: null, findrange: null, allrange: null });
    details.replaceChildren(...hints());
    totals.replaceChildren();
    view.draw();
  }

  function toggleCritical() {
    if (!has_path) return;
    router.replace({ critical: router.read("critical") ? null : 1 });
    critical.ariaPressed = String(Boolean(router.read("critical")));
    pathRemark.textContent = router.read("critical") && "Tracing it…";
    view.refresh();
  }

  const search = openSearch(source, router, {
    changed: () => view.refresh(),
    select: (part, event) => select(part, event, true),
    fail,
  });
  const critical = el(
    "button",
    {
      type: "button",
      hidden: !has_path,
      "aria-pressed": String(Boolean(router.read("critical"))),
      onclick: toggleCritical,
      title: "Fade all that the step does not wait for, and draw a line through the rest (C)",
    },
    "Critical path",
  );
  const stage = el("div", { class: "stage" }, canvas, tip);
  const bar = el(
    "div",
    { class: "bar" },
    ...search.nodes,
    el("button", { type: "button", onclick: showAll, title: "(0)" }, "Show all"),
    critical,
    pathRemark,
  );
  const notes = warnings.map((text) => ({ text, level: "warning" }));
  const node = el(
    "div",
    { class: "timeline", tabindex: "-1" },
    notes.length > 0 && el("div", { class: "banner" }, ...noteLines(notes, router)),
    bar,
    aligned && alignment(aligned, router),
    stage,
    panel,
  );
  let stopKeys = () => {};
  const resizing = new ResizeObserver(() => view.refresh());

  /** @param {number} part */
  function visit(part) {
    const [start, end] = extentOf(part);
    view.frameOn(start, end - start, 0.01);
  }

  /** @param {string} key */
  function toggle(key) {
    rows.toggle(key);
    loadOpenParts()
      .then(() => {
        view.refresh();
        return scene.range && mark(scene.range);
      })
      .catch(fail);
  }

  /** @param {(start: number, length: number) => unknown} action */
  const withSelection = (action) => () => {
    if (scene.selection) action(scene.selection.start_ns, scene.selection.duration_ns);
    else if (scene.range) action(scene.range[0], scene.range[1] - scene.range[0]);
  };

  /** @type {import("./keys.js").Command[]} */
  const commands = [
    {
      keys: ["W", "S"],
      about: "Zoom in and out",
      run: (key) => view.zoom(key === "W" ? 1 / ZOOM : ZOOM),
    },
    {
      keys: ["A", "D", "Left", "Right"],
      about: "Pan",
      run: (key) => view.pan(["A", "Left"].includes(key) ? -STEP_PIXELS : STEP_PIXELS, 0),
    },
    {
      keys: ["Up", "Down"],
      about: "Scroll",
      run: (key) => view.pan(0, key === "Up" ? -STEP_PIXELS : STEP_PIXELS),
    },
    { keys: ["0"], about: "Show all", run: showAll },
    {
      keys: ["F"],
      about: "Frame the selection",
      run: withSelection((first, length) => view.frameOn(first, length, 0.1)),
    },
    {
      keys: ["M"],
      about: "Mark the selection, and total it",
      run: withSelection((first, length) => mark([first, first + length]).catch(fail)),
    },
    { keys: ["C"], about: "The critical path", run: toggleCritical },
    { keys: ["Escape"], about: "Select nothing", run: clear },
    { keys: ["/"], about: "Search", run: search.focus },
    {
      keys: ["N", "P"],
      about: "The next and the previous hit",
      run: (key) => search.step(key === "N" ? 1 : -1),
    },
    { keys: ["?"], about: "These keys", run: () => showKeys(node) },
  ];

  async function start() {
    attachPointer(view, tip, {
      toggle,
      clear,
      visit,
      select: (part, event) => select(part, event).catch(fail),
      mark: (range) => mark(range).catch(fail),
    });
    stopKeys = listenForKeys(keyboard ?? node, commands, true);
    details.replaceChildren(...hints());
    await loadOpenParts();
    await restore();
    if (!view.isClosed) resizing.observe(stage);
  }

  /** Goes to what the address names: a view that was left there, an event, a step or a search. */
  async function restore() {
    const [[from], [to], event, step, range] = ["from", "to", "event", "show", "range"].map(
      numbers,
    );
    /** @param {number[]} place @param {boolean} [isOld] */
    const partOf = ([rank, capture], isOld = false) =>
      parts.findIndex((p) => p.rank === rank && p.capture === capture && !!p.is_old === isOld);
    const hasView = to > from;
    const selected = partOf(event, event[3] === 1);
    scene.scroll = Number(router.read("scroll")) || 0;
    if (hasView) view.show(from, to);
    else if (aligned)
      view.frameOn(aligned[0].start_ns, Math.max(...aligned.map((s) => s.duration_ns)), 0.05);
    else showAll();
    if (selected >= 0) await select(selected, event[2], !hasView).catch(fail);
    else if (!hasView && partOf(step) >= 0) {
      await reveal(partOf(step));
      if (step.length < 4) visit(partOf(step));
      else view.frameOn(step[2] - parts[partOf(step)].ahead_ns, step[3], 0.05);
    }
    await search.restore(!hasView && !aligned && selected < 0 && !step.length);
    if (range.length === 2) await mark(range).catch(fail);
  }

  function close() {
    view.isClosed = true;
    resizing.disconnect();
    stopKeys();
  }

  return { node, bar, start, close };
}
