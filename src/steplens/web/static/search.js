/** The timeline's search: by part of a name, or for the events that a link names. */

import { el } from "./dom.js";

/**
 * @param {import("./dom.js").Source} source
 * @param {import("./dom.js").Router} router
 * @param {{changed: () => void, select: (part: number, event: number) => Promise<void>, fail: (error: Error) => void}} timeline
 */
export function openSearch(source, router, timeline) {
  const found = el("span", { class: "dim", role: "status" });
  const title = el("span");
  let latest = 0;

  /** @param {number | null} hit Null only counts them. @param {boolean} selects */
  async function look(hit, selects) {
    const asked = ++latest;
    const [text, of, rank, steps] = ["search", "of", "rank", "steps"].map(router.read);
    if (!text && !of) return;
    const reply = await source("search", { text, of, rank, steps, hit: hit ?? 0 });
    if (asked !== latest) return;
    const [count, total] = [reply.count, reply.total ?? 0].map((n) => n.toLocaleString("en"));
    const cut = reply.total > reply.count ? `, the earliest of ${total}` : "";
    const where = rank || steps ? " in these ranks and steps" : "";
    title.textContent = chip.title = reply.title ?? "";
    chip.hidden = !reply.title;
    input.hidden = !chip.hidden;
    for (const button of arrows) button.hidden = reply.count < 2;
    if (!reply.count)
      found.textContent = `${of ? "None is here" : "Nothing has that name"}${where}`;
    else if (hit === null) found.textContent = `${count} found${cut}`;
    else found.textContent = `${(reply.hit + 1).toLocaleString("en")} of ${count}${cut}`;
    if (!reply.count || hit === null) return;
    router.replace({ hit: reply.hit + 1 });
    if (selects) await timeline.select(reply.part, reply.event);
  }

  /** The address counts hits from 1, and has none before the first is visited. */
  const place = () => Math.trunc(Number(router.read("hit"))) || 0;
  /** @param {number} by */
  const step = (by) => look(Math.max(place() - 1 + by, -1), true).catch(timeline.fail);

  /** @param {string} text */
  function searchFor(text) {
    latest++;
    router.replace({ search: text, of: null, hit: null });
    found.textContent = "";
    chip.hidden = true;
    input.hidden = false;
    for (const button of arrows) button.hidden = true;
    timeline.changed();
  }

  function focus() {
    if (input.hidden) searchFor("");
    input.focus();
  }

  const input = el("input", {
    type: "search",
    size: "38",
    placeholder: "Search names; Enter steps through them",
    "aria-label": "Search the timeline",
    value: router.read("search"),
    oninput: () => searchFor(input.value),
    onkeydown: (event) => event.key === "Enter" && step(event.shiftKey ? -1 : 1),
  });
  const clear = {
    type: "button",
    "aria-label": "Stop marking these",
    onclick: () => searchFor(""),
  };
  const chip = el("span", { class: "chip", hidden: true }, title, el("button", clear, "×"));
  const arrows = [-1, 1].map((by) => {
    const label = by < 0 ? "Previous (P)" : "Next (N)";
    const own = { type: "button", title: label, "aria-label": label, hidden: true };
    return el("button", { ...own, onclick: () => step(by) }, by < 0 ? "‹" : "›");
  });

  /** Goes to the address's hit, or to the first if it is to move. @param {boolean} moves */
  const restore = (moves) =>
    look(place() || moves ? Math.max(place() - 1, 0) : null, moves).catch((error) => {
      // The timeline is still worth showing without what the link meant to mark.
      searchFor("");
      timeline.fail(error);
    });
  return { nodes: [input, chip, ...arrows, found], step, focus, restore };
}
