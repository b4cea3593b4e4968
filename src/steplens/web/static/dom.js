/** @typedef {Record<string, string | number | null>} Link What to change in the address. */
/** @typedef {{href: (link: Link) => string, go: (link: Link) => void, read: (key: string) => string, replace: (link: Link) => void}} Router */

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

/** The theme's colours, resolved, for what CSS does not reach. */
export function palette() {
  const probe = document.body.appendChild(el("span", { hidden: true }));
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
