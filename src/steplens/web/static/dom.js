/** @typedef {Record<string, string | number | null>} Link What to change in the address. */
/** @typedef {{href: (link: Link) => string, go: (link: Link) => void, read: (key: string) => string, replace: (link: Link) => void}} Router */

/** @typedef {(route: string, parameters?: Record<string, string | number | boolean | null>) => Promise<any>} Source Answers as the function of that name in `timeline.py` does. */

/**
 * Children are nodes or text, never markup, so a name from a trace stays text.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string | boolean | null | undefined | ((event: any) => void)>} attributes
 * @param {...(Node | string | null | undefined | false)} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name.slice("on".length), value);
    else if (value === true) node.setAttribute(name, "");
    else if (typeof value === "string") node.setAttribute(name, value);
  }
  for (const child of children) if (child) node.append(child);
  return node;
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLInputElement} */ (document.getElementById(id));
}

/** @param {string[] | undefined} lines */
export function remarks(lines) {
  return (lines ?? []).map((line) => el("p", { class: "dim" }, line));
}

/**
 * A router whose state is in no address, for a view inside another page.
 * @param {Link} [initial]
 * @returns {Router}
 */
export function memoryRouter(initial = {}) {
  const values = { ...initial };
  /** @param {Link} link */
  const replace = (link) => void Object.assign(values, link);
  return { href: () => "", go: replace, read: (key) => String(values[key] ?? ""), replace };
}

/** The theme's colours inside a node, resolved, for what CSS does not reach. @param {Element} node */
export function palette(node) {
  const probe = node.appendChild(el("span", { hidden: true }));
  /** @param {string} name */
  const of = (name) => {
    probe.style.color = `var(--${name})`;
    return getComputedStyle(probe).color;
  };
  const found = {
    page: of("page"),
    card: of("card"),
    line: of("line"),
    text: of("text"),
    dim: of("dim"),
    accent: of("accent"),
    wash: of("wash"),
    bad: of("bad"),
  };
  probe.remove();
  return found;
}
