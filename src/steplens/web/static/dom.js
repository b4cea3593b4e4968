/** @typedef {Record<string, string | number | null>} Link What to change in the address. */
/** @typedef {{href: (link: Link) => string, go: (link: Link) => void, read: (key: string) => string, replace: (link: Link) => void}} Router */

/** @typedef {(route: string, parameters?: Record<string, string | number | boolean | null>) => Promise<any>} Source Answers as the function of that name in `timeline.py` does. */

const MENTION =
  /(\b(?:Overview|Findings|Breakdown|Serving|Operators|Kernels|Distributed|Memory|Plan) page\b|“[^”]{1,40}” box)/;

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

/**
 * A link, or plain text where the router has no such place.
 * @param {Router} router @param {Link} link @param {string} text
 */
export function linkTo(router, link, text) {
  const href = router.href(link);
  if (!href) return el("span", {}, text);
  // The address may have changed since the link was made.
  const update = () => node.setAttribute("href", router.href(link));
  const node = el("a", { href, onpointerdown: update, onclick: update }, text);
  return node;
}

/**
 * A sentence in which each page and each box that it names is a link. See `pages/wording.py`.
 * @param {string} text @param {Router} [router]
 */
export function prose(text, router) {
  return text.split(MENTION).map((piece, at) => {
    if (at % 2 === 0 || !router) return piece;
    if (piece.endsWith(" page"))
      return linkTo(router, { page: piece.split(" ")[0].toLowerCase() }, piece);
    const label = CSS.escape(piece.slice(1, piece.lastIndexOf("”")));
    const focus = () => {
      const box = document.querySelector(`:is(input, select, textarea)[aria-label="${label}"]`);
      /** @type {HTMLElement | null} */ (box)?.focus();
    };
    return el("button", { type: "button", class: "mention", onclick: focus }, piece);
  });
}

/** @param {string[] | undefined} lines @param {Router} [router] */
export function remarks(lines, router) {
  return (lines ?? []).map((line) => el("p", { class: "dim" }, ...prose(line, router)));
}

/** @param {{text: string, level: string}[] | undefined} notes @param {Router} router */
export function noteLines(notes, router) {
  return (notes ?? []).map(({ text, level }) =>
    el("p", { class: level === "warning" ? "note warning" : "note dim" }, ...prose(text, router)),
  );
}

/** Redraws, and gives the focus to what has taken its control's place. @param {Element} parent @param {() => void} redraw */
export function keepingFocus(parent, redraw) {
  const before = /** @type {HTMLInputElement} */ (document.activeElement);
  const label = parent.contains(before) && before.getAttribute("aria-label");
  const { selectionStart, selectionEnd } = before;
  redraw();
  if (!label || before.isConnected) return;
  const selector = `${before.tagName}[aria-label="${CSS.escape(label)}"]`;
  const after = /** @type {HTMLInputElement | null} */ (parent.querySelector(selector));
  after?.focus({ preventScroll: true });
  if (typeof selectionStart === "number") after?.setSelectionRange(selectionStart, selectionEnd);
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
    path: of("path"),
  };
  probe.remove();
  return found;
}
