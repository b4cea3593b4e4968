import { renderBlocks } from "./blocks.js";
import { byId, el } from "./dom.js";
import { dropFigures } from "./figure.js";

/** @type {[string, any[]][]} */
const reportPages = JSON.parse(byId("data").textContent ?? "[]");
/** A report has no server, so its links do nothing. */
const inertRouter = { href: () => "", go: () => {}, read: () => "", replace: () => {} };

function showReport() {
  const [current, blocks] =
    reportPages.find(([name]) => `#${name}` === location.hash) ?? reportPages[0];
  byId("pages").replaceChildren(
    ...reportPages.map(([name]) =>
      el("a", { href: `#${name}`, "aria-current": name === current ? "page" : null }, name),
    ),
  );
  dropFigures(byId("main"));
  byId("main").replaceChildren(renderBlocks(blocks, inertRouter));
}

addEventListener("hashchange", showReport);
showReport();
