import { el, remarks } from "./dom.js";
import { formatInstant, formatTime } from "./format.js";
import { renderTable } from "./table.js";

/** The contents of the panel under the timeline. */

export function hints() {
  return remarks([
    "Click a slice for its details, and the arrows to what it launched.",
    "Drag to pan. Ctrl and the wheel, or W and S, zoom. Shift and a drag total a range.",
    "Press ? for all keys.",
  ]);
}

/** @param {any} event @param {(event: number) => void} select */
export function eventDetails(event, select) {
  /** @type {any[]} */
  const others = event.arrows
    .flat()
    .filter((/** @type {any} */ point) => point.event !== event.event);
  const related = others.map((point) =>
    el("button", { type: "button", onclick: () => select(point.event) }, point.name),
  );
  const args = Object.entries(parseArgs(event.args)).map(([name, value]) => [
    name,
    typeof value === "string" ? value : JSON.stringify(value),
  ]);
  const facts = [
    ["Duration", formatTime(event.duration_ns)],
    ["Start", formatInstant(event.start_ns, 1000)],
    [
      "Kind",
      [
        event.kind,
        event.phase !== "other" && event.phase,
        event.step !== null && `step ${event.step}`,
      ]
        .filter(Boolean)
        .join(", "),
    ],
    ["Launched by", event.op],
    ["Linked to", related.length ? el("div", { class: "bar" }, ...related) : null],
    ...args,
    ["Full name", event.name !== event.title && event.name],
    ["Stack", event.stack?.split(";").reverse().join("\n")],
  ];
  const lines = facts
    .filter(([, value]) => value)
    .flatMap(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]);
  return [el("h2", {}, event.title), el("dl", { class: "facts" }, ...lines)];
}

/** Whole numbers too large for JavaScript keep their digits. @param {string | null} text */
function parseArgs(text) {
  /** @param {string} _ @param {any} value @param {{source?: string}} [context] */
  const exact = (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) ? (context?.source ?? value) : value;
  return JSON.parse(text ?? "{}", exact);
}

/** @param {{rows: any[], busy_ns: number}} totals @param {number} length @param {number} captures @param {import("./dom.js").Router} router */
export function rangeTotals({ rows, busy_ns }, length, captures, router) {
  const busy = busy_ns
    ? `; a device is busy for ${Math.round((100 * busy_ns) / length / captures)}% of it`
    : "";
  const table = {
    title: `${formatTime(length)} marked${busy}`,
    columns: ["name", "kind", "calls", "time in range"].map((title, at) => ({
      title,
      text: at < 2,
    })),
    rows: rows.map(({ name, kind, calls, total_ns }) => ({
      cells: [name, kind, String(calls), formatTime(total_ns)],
      keys: [name, kind, calls, total_ns],
    })),
    total: rows.length,
  };
  return [renderTable(table, router, "range")];
}
