import { fetchJson, router, state } from "./address.js";
import { renderBlocks } from "./blocks.js";
import { byId, el } from "./dom.js";
import { dropFigures } from "./figure.js";
import { formatBytes } from "./format.js";
import { listenForKeys, showKeys } from "./keys.js";
import { openTimeline } from "./timeline.js";

const LINK_PARAMETERS = ["per_node", "link_gb_s", "network_gb_s"];
/** Each page, with the parameters that it sends to the server. @type {Record<string, string[]>} */
const PAGES = {
  overview: [],
  timeline: [],
  operators: ["by"],
  kernels: ["by"],
  distributed: ["by"],
  memory: ["device", "at"],
  compare: ["old", "by", "within"],
  sql: ["query"],
  predict: ["on", "source", ...LINK_PARAMETERS],
  live: [],
};
/** The parameters of the plan page, which needs no run. */
const PLAN_PARAMETERS = [
  ...["config", "on", "seq_len", "global_batch", "precision", "software", "price_per_hour"],
  ...["dp", "tp", "pp", "cp", "ep", "zero", "micro_batch", "recompute", ...LINK_PARAMETERS],
];
/** A monitor's log has no ops, so it has only these pages. */
const MONITOR_PAGES = ["live", "overview", "timeline", "sql"];
const QUICK_POLL_MS = 400;
const SLOW_POLL_MS = 3000;
const main = byId("main");

/** @type {{folder: string, rows: any[]}} */
let library = { folder: "", rows: [] };
let latestRender = 0;
let close = () => {};
/** @type {number | undefined} */
let polling;

/** @param {string} name */
const runTitle = (name) => (name === "." ? library.folder : name);
const currentRun = () => library.rows.find((row) => row.name === router.read("run"));

const pages = () =>
  currentRun()?.monitored ? MONITOR_PAGES : Object.keys(PAGES).filter((name) => name !== "live");

function currentPage() {
  const page = router.read("page") || pages()[0];
  if (page === "plan") return page;
  return router.read("run") && Object.hasOwn(PAGES, page) ? page : "runs";
}

/** @param {Node} node */
function setContent(node) {
  close();
  close = () => {};
  dropFigures(main);
  main.replaceChildren(node);
}

/** @param {string} text @param {string} line @param {string} [tone] */
const notice = (text, line, tone) =>
  renderBlocks([{ type: "empty", text, lines: [line], tone }], router);

function drawHeader() {
  const page = currentPage();
  const run = router.read("run");
  document.documentElement.dataset.theme = router.read("theme");
  const hasRun = page !== "runs" && Boolean(run);
  document.title = hasRun ? `${runTitle(run)} · ${page} · steplens` : "steplens";
  byId("run").replaceChildren(
    ...library.rows.map(({ name }) =>
      el("option", { value: name, selected: name === run }, runTitle(name)),
    ),
  );
  byId("pages").replaceChildren(
    ...[...(hasRun ? pages() : []), "plan"].map((name) =>
      el(
        "a",
        { href: router.href({ page: name }), "aria-current": name === page ? "page" : null },
        name === "sql" ? "SQL" : name,
      ),
    ),
  );
  byId("run").hidden = !hasRun;
  for (const name of ["rank", "steps"]) {
    byId(name).hidden = ["runs", "live", "plan"].includes(page);
    byId(name).value = router.read(name);
  }
}

function runList() {
  if (!library.rows.length) {
    return notice(
      `No runs in ${library.folder} yet`,
      "They appear here as their traces do. Try: steplens record -- python train.py",
    );
  }
  const rows = library.rows.map((run) => {
    const changed = run.modified_ns ? new Date(run.modified_ns / 1e6).toLocaleString() : "-";
    const status = run.error ?? (run.state === "unread" ? "" : run.state);
    return {
      cells: [runTitle(run.name), String(run.files), formatBytes(run.bytes), changed, status],
      keys: [run.name, run.files, run.bytes, run.modified_ns, status],
      link: { page: run.monitored ? "live" : "overview", run: run.name, rank: null, steps: null },
    };
  });
  const columns = ["run", "files", "size", "changed", "state"].map((title) => ({
    title,
    text: ["run", "state"].includes(title),
  }));
  return renderBlocks(
    [{ type: "table", title: `Runs in ${library.folder}`, columns, rows, total: rows.length }],
    router,
  );
}

async function show() {
  const render = ++latestRender;
  const page = currentPage();
  const now = state();
  // A view that is on its way out must not write its state into the next one's address.
  close();
  drawHeader();
  main.ariaBusy = String(page !== "runs");
  if (page === "runs") return setContent(runList());
  pollIn(QUICK_POLL_MS);
  try {
    if (page === "timeline") {
      /** @type {import("./dom.js").Source} */
      const source = (route, more) =>
        fetchJson(`timeline/${route}`, { run: now.get("run"), ...more });
      const timeline = await openTimeline(source, router, window);
      if (render !== latestRender) return;
      setContent(timeline.node);
      close = timeline.close;
      await timeline.start();
    } else {
      const scope = page === "live" ? ["run"] : ["run", "rank", "steps"];
      const names = page === "plan" ? PLAN_PARAMETERS : [...scope, ...PAGES[page]];
      const { blocks } = await fetchJson(
        `pages/${page}`,
        Object.fromEntries(names.map((name) => [name, now.get(name)])),
      );
      if (render === latestRender) setContent(renderBlocks(blocks, router));
    }
  } catch (error) {
    if (render === latestRender)
      setContent(notice("This cannot be shown", /** @type {Error} */ (error).message, "bad"));
  }
  if (render === latestRender) main.ariaBusy = "false";
}

/** Redraws the live page, unless the user has focused or selected something in it. */
async function refresh() {
  const render = latestRender;
  const response = await fetchJson("pages/live", { run: router.read("run") }).catch(
    (error) => error,
  );
  const isInUse = main.contains(document.activeElement) || !getSelection()?.isCollapsed;
  if (render !== latestRender || isInUse) return;
  if (!response.blocks)
    return setContent(notice("This is no longer live", response.message, "bad"));
  setContent(renderBlocks(response.blocks, router));
}

/** @param {number} ms */
function pollIn(ms) {
  clearTimeout(polling);
  polling = setTimeout(poll, ms);
}

/** Notices new files, and shows how far a run has been read. */
async function poll() {
  const before = library;
  const runBefore = currentRun();
  library = document.hidden ? library : await fetchJson("runs").catch(() => library);
  const run = currentRun();
  const isBusy = main.ariaBusy === "true";
  pollIn(isBusy ? QUICK_POLL_MS : SLOW_POLL_MS);
  if (isBusy && run?.state === "reading") {
    const bar = el("progress", { value: String(run.read_share), "aria-label": "Read so far" });
    const waiting = notice(
      `Reading ${runTitle(run.name)}`,
      `${formatBytes(run.bytes)}. This is done once; the next time it opens from the cache.`,
    );
    waiting.firstElementChild?.append(bar);
    setContent(waiting);
  } else if (currentPage() === "live" && !isBusy && !document.hidden) {
    if (before.rows.length !== library.rows.length) drawHeader();
    refresh();
  } else if (runBefore && run && runBefore.modified_ns !== run.modified_ns && !run.monitored)
    show();
  else if (currentPage() === "runs" && JSON.stringify(before) !== JSON.stringify(library)) show();
  else if (before.rows.length !== library.rows.length) drawHeader();
}

function switchTheme() {
  const theme =
    router.read("theme") || (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  router.go({ theme: theme === "dark" ? "light" : "dark" });
}

listenForKeys(window, [
  {
    keys: pages().map((_, at) => String(at + 1)),
    about: "Go to a page",
    run: (key) => {
      const page = pages()[Number(key) - 1];
      if (page) router.go({ page });
    },
  },
  {
    keys: ["/"],
    about: "Search",
    run: () => /** @type {HTMLElement | null} */ (main.querySelector("[type=search]"))?.focus(),
  },
  { keys: ["T"], about: "Light or dark", run: switchTheme },
  { keys: ["?"], about: "These keys", run: () => showKeys(document.body) },
]);
byId("theme").onclick = switchTheme;
byId("help").onclick = () => showKeys(document.body);
byId("run").onchange = () => {
  const run = library.rows.find((row) => row.name === byId("run").value);
  const page = run?.monitored === currentRun()?.monitored ? currentPage() : null;
  router.go({ page, run: byId("run").value, rank: null, steps: null });
};
for (const name of ["rank", "steps"])
  byId(name).onchange = () => router.go({ [name]: byId(name).value.trim() });
addEventListener("hashchange", show);

// The server has put the token in a cookie, and it should not travel with a pasted link.
if (location.search) history.replaceState(null, "", location.pathname + location.hash);
try {
  library = await fetchJson("runs");
  const only =
    library.rows.find((row) => row.monitored && row.name === ".") ??
    (library.rows.length === 1 && library.rows[0]);
  if (only && !location.hash) router.replace({ run: only.name });
  pollIn(SLOW_POLL_MS);
  await show();
} catch (error) {
  setContent(notice("The runs cannot be listed", /** @type {Error} */ (error).message, "bad"));
}
