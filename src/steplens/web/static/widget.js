/** The timeline inside a notebook's cell. `api/widget.py` answers its requests. */

import { el, memoryRouter } from "./dom.js";
import { openTimeline } from "./timeline.js";

const PATIENCE_MS = 2000;
const STYLE = `
  .timeline { color: var(--text); border: 1px solid var(--line); outline: none; }
  .timeline .panel { max-height: 30%; }
  .waiting { position: absolute; right: 8px; top: 8px; padding: 4px 10px; border-radius: 6px;
    background: var(--wash); color: var(--text); }`;
/** How JupyterLab and VS Code mark their themes on the body. */
const THEME_ATTRIBUTES = ["data-jp-theme-light", "data-vscode-theme-kind"];

/** Empty where the notebook does not say, and the system's theme holds. */
function notebookTheme() {
  const [isLight, kind] = THEME_ATTRIBUTES.map((name) => document.body.getAttribute(name));
  if (isLight) return isLight === "true" ? "light" : "dark";
  if (kind) return kind.includes("light") ? "light" : "dark";
  return "";
}

/**
 * @param {any} model
 * @param {HTMLElement} waiting Is shown while an answer is overdue.
 */
function connect(model, waiting) {
  /** @type {Map<string, (reply: any) => void>} */
  const pending = new Map();
  // Every view of the widget, in any browser, hears every reply.
  const view = Math.random().toString(36);
  let requests = 0;
  const onReply = (/** @type {any} */ reply) => pending.get(reply.id)?.(reply);
  model.on("msg:custom", onReply);

  /** @type {import("./dom.js").Source} */
  const source = (route, parameters = {}) =>
    new Promise((resolve, reject) => {
      const id = `${view}:${requests++}`;
      const timer = setTimeout(() => waiting.removeAttribute("hidden"), PATIENCE_MS);
      pending.set(id, ({ answer, error }) => {
        clearTimeout(timer);
        pending.delete(id);
        waiting.hidden ||= !pending.size;
        if (error) reject(new Error(error));
        else resolve(JSON.parse(answer));
      });
      const given = Object.entries(parameters).filter(([, value]) => value !== "");
      model.send({ id, route, parameters: Object.fromEntries(given) });
    });
  return { source, disconnect: () => model.off("msg:custom", onReply) };
}

/** @param {{model: any, el: HTMLElement}} context */
function render({ model, el: cell }) {
  // Without this JupyterLab would take what is typed here for commands, such as to delete a cell.
  const host = el("div", { class: "steplens-timeline", "data-lm-suppress-shortcuts": "true" });
  host.style.position = "relative";
  host.addEventListener("keydown", (event) => event.stopPropagation());
  const resize = () => host.style.setProperty("height", `${model.get("height")}px`);
  resize();
  model.on("change:height", resize);

  const text = "Waiting for the kernel, which is busy or has been restarted.";
  const waiting = el("div", { class: "waiting", role: "status", hidden: true }, text);
  const root = host.attachShadow({ mode: "open" });
  root.append(el("style", {}, model.get("_style") + STYLE), waiting);
  cell.append(host);

  const { source, disconnect } = connect(model, waiting);
  const router = memoryRouter(model.get("_state"));
  /** @type {Promise<{node: HTMLElement, close: () => void} | null>} */
  let shown = Promise.resolve(null);

  /** The canvas takes its colours when it opens. The router keeps its place. */
  function show() {
    shown = shown.then(async (old) => {
      old?.close();
      old?.node.remove();
      host.dataset.theme = notebookTheme();
      try {
        const timeline = await openTimeline(source, router);
        waiting.before(timeline.node);
        await timeline.start();
        return timeline;
      } catch (error) {
        waiting.before(el("p", { class: "bad" }, /** @type {Error} */ (error).message));
        return null;
      }
    });
  }

  const themes = new MutationObserver(() => host.dataset.theme !== notebookTheme() && show());
  themes.observe(document.body, { attributeFilter: THEME_ATTRIBUTES });
  show();
  return () => {
    themes.disconnect();
    model.off("change:height", resize);
    shown.then((timeline) => timeline?.close()).finally(disconnect);
  };
}

export default { render };
