/** All state is in the address, so it survives a reload, Back, and a paste to a colleague. */

/** @typedef {import("./dom.js").Link} Link */

const KEPT_ACROSS_PAGES = ["run", "rank", "steps", "theme"];

export function state() {
  return new URLSearchParams(location.hash.slice(1));
}

/** @param {Link} link */
function href(link) {
  const next = state();
  if ("page" in link) {
    for (const key of [...next.keys()]) if (!KEPT_ACROSS_PAGES.includes(key)) next.delete(key);
  }
  for (const [key, value] of Object.entries(link)) {
    if (value === null || value === "") next.delete(key);
    else next.set(key, String(value));
  }
  return `#${next}`;
}

/** @type {import("./dom.js").Router} */
export const router = {
  href,
  go: (link) => {
    location.hash = href(link);
  },
  read: (key) => state().get(key) ?? "",
  // Records what the page already shows, without a history entry or a redraw.
  replace: (link) => history.replaceState(null, "", href(link)),
};

/**
 * @param {string} path
 * @param {Record<string, string | number | boolean | null>} parameters
 * @returns {Promise<any>}
 */
export async function fetchJson(path, parameters = {}) {
  const entries = Object.entries(parameters).filter(([, value]) => value !== null && value !== "");
  const query = new URLSearchParams(entries.map(([key, value]) => [key, String(value)]));
  const response = await fetch(`api/${path}?${query}`).catch(() => {
    throw new Error("The server does not answer. Is steplens serve still running?");
  });
  const body = await response
    .json()
    .catch(() => ({ error: "The server failed; see its terminal." }));
  if (!response.ok) throw new Error(body.error);
  return body;
}
