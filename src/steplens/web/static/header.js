/** The bar above every page: the run, what it is narrowed to, and the menu of pages. */

import { fetchJson, fetchRoute, request, router } from "./address.js";
import { byId, el, linkTo } from "./dom.js";
import { listenForKeys, showKeys } from "./keys.js";
import { currentRun, findRun, library, runTitle } from "./library.js";

const BOXES = ["rank", "steps", "step_marker"];
export const PAGES_WITHOUT_A_RUN = ["runs", "plan", "checkpoints"];
/** The pages of each run, once the server has named them. @type {Map<string, string[]>} */
const tabsOfRuns = new Map();

export function currentPage() {
  const page = router.read("page") || (currentRun()?.monitored ? "live" : "overview");
  return router.read("run") || PAGES_WITHOUT_A_RUN.includes(page) ? page : "runs";
}

function tabs() {
  const page = currentPage();
  const run = page === "runs" ? "" : router.read("run");
  const own = run ? (tabsOfRuns.get(run) ?? ["overview", "timeline"]) : ["runs"];
  const live = run && currentRun()?.monitored ? ["live"] : [];
  const unlisted = PAGES_WITHOUT_A_RUN.includes(page) ? [] : [page];
  return [...new Set([...live, ...own, ...unlisted, "plan", "checkpoints"])];
}

/** The scope in the address, with these changes. @param {Record<string, string>} changes */
function scope(changes = {}) {
  return Object.fromEntries(
    ["run", ...BOXES].map((key) => [key, changes[key] ?? router.read(key)]),
  );
}

/** Asks which pages the run has. That fails if the address narrows it to what it has not. */
export async function loadTabs() {
  const asked = scope();
  tabsOfRuns.set(asked.run, (await fetchJson("pages/tabs", asked)).tabs);
  drawMenu();
}

/** Shows why a box's value is refused, or with no error that none is. @param {any} [error] */
export function showRefusal(error) {
  for (const name of BOXES) byId(name).ariaInvalid = String(name === error?.field);
  byId("refusal").textContent = error?.message ?? "";
}

function drawMenu() {
  byId("pages").replaceChildren(
    ...tabs().map((name) => {
      const link = linkTo(router, { page: name }, name === "sql" ? "SQL" : name);
      if (name === currentPage()) link.setAttribute("aria-current", "page");
      return link;
    }),
  );
}

export function drawRunMenu() {
  const run = router.read("run");
  const names = new Set([...library.rows.map((row) => row.name), run]);
  const menu = /** @type {HTMLSelectElement} */ (document.getElementById("run"));
  // Replacing the options would close the menu under the user's hand.
  if (String([...menu.options].map((option) => option.value)) !== String([...names]))
    menu.replaceChildren(
      ...[...names].map((name) => el("option", { value: name }, runTitle(name))),
    );
  menu.value = run;
  menu.title = runTitle(run);
}

export function drawHeader() {
  const page = currentPage();
  const run = router.read("run");
  const isOfRun = !PAGES_WITHOUT_A_RUN.includes(page);
  document.documentElement.dataset.theme = router.read("theme");
  document.title = [isOfRun && runTitle(run), page, "steplens"].filter(Boolean).join(" · ");
  drawRunMenu();
  drawMenu();
  showRefusal();
  byId("run").hidden = !isOfRun;
  byId("scope").hidden = byId("report").hidden = !isOfRun || page === "live";
  for (const name of BOXES) byId(name).value = router.read(name);
}

/** A value that the run refuses stays in its box, and the page stays as it is. @param {string} name */
async function narrow(name) {
  const value = byId(name).value.trim();
  try {
    await fetchJson("pages/tabs", scope({ [name]: value }));
  } catch (error) {
    if (/** @type {any} */ (error).field === name) return showRefusal(error);
  }
  showRefusal();
  // The timeline's place belongs to the ranks and steps that it had.
  const place = { from: null, to: null, scroll: null, toggled: null, hit: null };
  router.go({ [name]: value, ...place });
}

function switchRun() {
  const run = byId("run").value;
  const isAlike = findRun(run)?.monitored === currentRun()?.monitored;
  // Choosing the run that this one is compared with swaps the two.
  const [old, below] = ["old", "below"].map((key) =>
    router.read(router.read(key) === run ? "run" : key),
  );
  const whole = Object.fromEntries([...BOXES, "partial"].map((name) => [name, null]));
  router.go(isAlike ? { run, old, below } : { run, page: null, ...whole });
}

function switchTheme() {
  const theme =
    router.read("theme") || (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  router.go({ theme: theme === "dark" ? "light" : "dark" });
}

async function saveReport() {
  const button = byId("report");
  const label = button.textContent;
  const old = currentPage() === "compare" ? request().old : null;
  const name = runTitle(router.read("run")).replace(/[^\w.-]+/g, "-");
  button.disabled = true;
  button.textContent = "Writing the report…";
  try {
    const response = await fetchRoute("pages/report", { ...scope(), old: old ?? null });
    const href = URL.createObjectURL(await response.blob());
    el("a", { href, download: `${name}-${old ? "comparison" : "report"}.html` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    showRefusal(error);
  }
  button.disabled = false;
  button.textContent = label;
}

export function startHeader() {
  const help = () => showKeys(document.body);
  listenForKeys(window, [
    {
      keys: [..."123456789"],
      about: "Go to a page",
      run: (key) => {
        const page = tabs()[Number(key) - 1];
        if (page) router.go({ page });
      },
    },
    {
      keys: ["/"],
      about: "Search",
      run: () =>
        /** @type {HTMLElement | null} */ (byId("main").querySelector("[type=search]"))?.focus(),
    },
    { keys: ["T"], about: "Light or dark", run: switchTheme },
    { keys: ["?"], about: "These keys", run: help },
  ]);
  byId("home").onclick = (event) => {
    event.preventDefault();
    router.go({ page: "runs" });
  };
  byId("theme").onclick = switchTheme;
  byId("help").onclick = help;
  byId("report").onclick = saveReport;
  byId("run").onchange = switchRun;
  for (const name of BOXES) byId(name).onchange = () => narrow(name);
}
