import { el } from "./dom.js";
import { listenForKeys, showKeys } from "./keys.js";
import { RULER } from "./paint.js";
import { eventDetails, hints, rangeTotals } from "./panel.js";
import { attachPointer } from "./pointer.js";
import { LANE, Rows } from "./rows.js";
import { Viewport } from "./viewport.js";

const STEP_PIXELS = 120;
const ZOOM = 1.5;
const MAX_CAPTURES_IN_TOTALS = 64;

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
  /** @type {{parts: import("./rows.js").Part[]}} */
  const { parts } = await source("layout");
  /** @param {string} key */
  const numbers = (key) => router.read(key).split(":").filter(Boolean).map(Number);
  const shown = new Set(
    [...parts.keys()].filter((at) => isChosen(parts[at].rank, router.read("rank"))),
  );
  if (!shown.size) throw new Error(`There is no rank ${router.read("rank")} in this run.`);
  const rows = new Rows(parts, shown, new Set(router.read("toggled").split(",").filter(Boolean)));
  const canvas = el("canvas", { tabindex: "0", "aria-label": "Timeline" });
  const tip = el("div", { class: "tip", hidden: true });
  const panel = el("div", { class: "panel" });
  const found = el("span", { class: "dim", role: "status" });
  const fail = (/** @type {Error} */ error) =>
    panel.replaceChildren(el("p", { class: "bad" }, error.message));
  const view = new Viewport(canvas, source, router, rows, fail);
  const { scene } = view;
  /** Where each capture's steps lie. @type {Map<number, number[]>} */
  const extents = new Map();
  let hit = -1;

  async function loadOpenParts() {
    const missing = rows.shown.filter((at) => rows.isPartOpen(at) && !parts[at].tracks);
    await Promise.all(
      missing.map(async (part) => {
        const response = await source("tracks", { part });
        parts[part].tracks = response.tracks;
        extents.set(part, [
          Math.min(response.start_ns, parts[part].start_ns),
          Math.max(response.end_ns, parts[part].end_ns),
          response.start_ns,
          response.end_ns,
        ]);
      }),
    );
    rows.arrange();
  }

  /** Frames the first capture of each rank, since captures may lie hours apart. */
  function showAll() {
    const firstCaptures = rows.shown.filter(
      (at) => parts[at].capture === parts[rows.shown[0]].capture,
    );
    const spans = firstCaptures.flatMap((at) => extents.get(at)?.slice(2) ?? []);
    const times = spans.length
      ? spans
      : [parts[firstCaptures[0]].start_ns, parts[firstCaptures[0]].end_ns];
    view.frameOn(Math.min(...times), Math.max(...times) - Math.min(...times), 0.01);
  }

  /** @param {number} part @param {number[] | null} [place] */
  async function reveal(part, place) {
    if (!rows.shown.includes(part)) rows.shown.push(part);
    if (!rows.isPartOpen(part)) rows.toggle(String(part));
    await loadOpenParts();
    const row = rows.list.find(
      (each) => each.key === (place ? `${part}:${place[0]}` : String(part)),
    );
    if (place && row && place[1] >= row.lanes) rows.toggle(row.key);
    rows.arrange();
    const y = (place ? rows.yOf(part, place) : row?.y) ?? 0;
    const room = canvas.clientHeight - RULER;
    if (y < scene.scroll || y + 2 * LANE > scene.scroll + room)
      scene.scroll = y - (place ? room / 2 : 0);
  }

  /** @param {number} part @param {number} event @param {boolean} [reframe] Whether the view moves to it. */
  async function select(part, event, reframe) {
    const details = await source("event", { part, event });
    if (view.isClosed) return;
    scene.selection = { ...details, part };
    router.replace({ event: `${parts[part].rank}:${parts[part].capture}:${event}` });
    panel.replaceChildren(
      ...eventDetails(details, (other) => select(part, other, true).catch(fail)),
    );
    if (!reframe) return view.draw();
    await reveal(part, details.place);
    view.frameOn(details.start_ns, details.duration_ns, 2);
  }

  /** @param {number[]} range */
  async function mark(range) {
    const start = Math.floor(range[0]);
    const end = Math.ceil(range[1]);
    scene.range = [start, end];
    router.replace({ range: `${start}:${end}` });
    view.draw();
    const open = rows.shown
      .filter((at) => {
        const [first, last] = extents.get(at) ?? [0, 0];
        return rows.isPartOpen(at) && first < end && last > start;
      })
      .slice(0, MAX_CAPTURES_IN_TOTALS);
    if (!open.length || start === end) return;
    const totals = await source("totals", { start, end, parts: open.join(",") });
    panel.replaceChildren(...rangeTotals(totals, end - start, open.length, router));
  }

  function clear() {
    scene.selection = scene.range = null;
    router.replace({ event: null, range: null });
    panel.replaceChildren(...hints());
    view.draw();
  }

  /** @param {number} by */
  async function nextHit(by) {
    if (!view.search) return;
    const response = await source("search", {
      text: view.search,
      rank: router.read("rank"),
      steps: router.read("steps"),
      hit: Math.max(hit + by, -1),
    });
    found.textContent = response.count
      ? `${response.hit + 1} of ${response.count.toLocaleString("en")}`
      : "Nothing has that name";
    if (!response.count) return;
    hit = response.hit;
    await select(response.part, response.event, true);
  }

  function toggleCritical() {
    view.critical = !view.critical;
    critical.ariaPressed = String(view.critical);
    router.replace({ critical: view.critical ? 1 : null });
    view.refresh();
  }

  const search = el("input", {
    type: "search",
    size: "40",
    placeholder: "Search names; Enter steps through them",
    "aria-label": "Search the timeline",
    value: view.search,
    oninput: () => {
      view.search = search.value;
      hit = -1;
      found.textContent = "";
      router.replace({ search: search.value });
      view.refresh();
    },
    onkeydown: (event) => event.key === "Enter" && nextHit(event.shiftKey ? -1 : 1).catch(fail),
  });
  const critical = el(
    "button",
    {
      type: "button",
      "aria-pressed": String(view.critical),
      onclick: toggleCritical,
      title:
        "Fade all that the step does not wait for. In a large run, only some steps are replayed.",
    },
    "Critical path",
  );
  const stage = el("div", { class: "stage" }, canvas, tip);
  const bar = el(
    "div",
    { class: "bar" },
    search,
    critical,
    el("button", { type: "button", onclick: showAll }, "Show all"),
    found,
  );
  const node = el("div", { class: "timeline", tabindex: "-1" }, bar, stage, panel);
  let stopKeys = () => {};
  const resizing = new ResizeObserver(() => view.refresh());

  /** @param {number} part */
  function visit(part) {
    const [start, end] = extents.get(part)?.slice(2) ?? [parts[part].start_ns, parts[part].end_ns];
    view.frameOn(start, end - start, 0.01);
  }

  /** @param {string} key */
  function toggle(key) {
    rows.toggle(key);
    loadOpenParts().then(() => view.refresh(), fail);
  }

  /** @param {(start: number, length: number) => unknown} action */
  const withSelection = (action) => () => {
    if (scene.selection) action(scene.selection.start_ns, scene.selection.duration_ns);
    else if (scene.range) action(scene.range[0], scene.range[1] - scene.range[0]);
  };

  async function start() {
    attachPointer(view, tip, {
      toggle,
      clear,
      visit,
      select: (part, event) => select(part, event).catch(fail),
      mark: (range) => mark(range).catch(fail),
    });
    stopKeys = listenForKeys(keyboard ?? node, [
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
      { keys: ["/"], about: "Search", run: () => search.focus() },
      { keys: ["?"], about: "These keys", run: () => showKeys(node) },
    ]);
    panel.replaceChildren(...hints());
    await loadOpenParts();
    await restore();
    if (!view.isClosed) resizing.observe(stage);
  }

  /** Goes to what the address names: a view that was left there, an event, a step or a search. */
  async function restore() {
    const [[from], [to], event, step, range] = ["from", "to", "event", "show", "range"].map(
      numbers,
    );
    const partOf = (/** @type {number[]} */ [rank, capture]) =>
      parts.findIndex((each) => each.rank === rank && each.capture === capture);
    const hasView = to > from;
    scene.scroll = Number(router.read("scroll")) || 0;
    if (hasView) view.show(from, to);
    else showAll();
    if (range.length === 2) await mark(range);
    if (partOf(event) >= 0) await select(partOf(event), event[2], !hasView).catch(fail);
    else if (!hasView && partOf(step) >= 0) {
      await reveal(partOf(step));
      if (step.length < 4) return visit(partOf(step));
      view.frameOn(step[2] - parts[partOf(step)].ahead_ns, step[3], 0.05);
    } else if (!hasView) await nextHit(1);
  }

  function close() {
    view.isClosed = true;
    resizing.disconnect();
    stopKeys();
  }

  return { node, start, close };
}
