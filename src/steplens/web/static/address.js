/** All state is in the address, so it survives a reload, Back, and a paste to a colleague. */

/** @typedef {import("./dom.js").Link} Link */

const KEPT_ACROSS_PAGES = [
  ...["run", "rank", "steps", "step_marker", "partial", "theme"],
  ...["old", "config", "goal"],
];
/** What the user asked or typed. The rest names something in one run. */
const KEPT_ACROSS_RUNS = [
  ...[
    "page",
    "theme",
    "by",
    "query",
    "draft",
    "search",
    "critical",
    "old",
    "below",
    "config",
    "goal",
    "kind",
    "category",
  ],
  ...["on", "source", "per_node", "link_gb_s", "network_gb_s", "what_if", "speedup"],
];
/** How one table or figure is shown, by its place on the page. Another result starts afresh. */
const OF_ONE_BLOCK = /^(sort|find|all|zoom|hide|level)([0-9.]+|range)$/;

export function state() {
  return new URLSearchParams(location.hash.slice(1));
}

/** The state that decides what the server sends. */
export function request() {
  const isLocal = (/** @type {string} */ key) =>
    OF_ONE_BLOCK.test(key) ||
    ["draft", "top", "theme", "page", "partial"].includes(key) ||
    (key === "config" && router.read("page") !== "plan");
  return Object.fromEntries([...state()].filter(([key]) => !isLocal(key)));
}

/** @param {Link} link @param {(key: string) => boolean} keeps */
function changed(link, keeps) {
  const next = new URLSearchParams([...state()].filter(([key]) => keeps(key)));
  for (const [key, value] of Object.entries(link)) {
    if (value === null || value === "") next.delete(key);
    else next.set(key, String(value));
  }
  return `#${next}`;
}

/** @param {Link} link */
function href(link) {
  if ("page" in link) return changed(link, (key) => KEPT_ACROSS_PAGES.includes(key));
  if ("run" in link) return changed(link, (key) => KEPT_ACROSS_RUNS.includes(key));
  return changed(link, (key) => "theme" in link || !OF_ONE_BLOCK.test(key));
}

/** @type {import("./dom.js").Router} */
export const router = {
  href,
  go: (link) => {
    location.hash = href(link);
  },
  read: (key) => state().get(key) ?? "",
  // Records what the page already shows, without a history entry or a redraw.
  replace: (link) =>
    history.replaceState(
      null,
      "",
      changed(link, () => true),
    ),
};

/**
 * A refusal is thrown as an error, with the `field` that it is about if the server names one.
 * @param {string} path
 * @param {Record<string, string | number | boolean | null>} parameters
 */
export async function fetchRoute(path, parameters = {}) {
  const entries = Object.entries(parameters).filter(([, value]) => value !== null && value !== "");
  const query = new URLSearchParams(entries.map(([key, value]) => [key, String(value)]));
  const response = await fetch(`api/${path}?${query}`).catch(() => {
    throw new Error("The server does not answer. Is steplens serve still running?");
  });
  if (response.ok) return response;
  const { error, field } = await response
    .json()
    .catch(() => ({ error: "The server failed; see its terminal." }));
  throw Object.assign(new Error(error), { field });
}

/** @type {(...request: Parameters<typeof fetchRoute>) => Promise<any>} */
export const fetchJson = async (path, parameters) => (await fetchRoute(path, parameters)).json();
