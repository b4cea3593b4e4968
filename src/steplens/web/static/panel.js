import { el, remarks } from "./dom.js";
import { formatInstant, formatTime } from "./format.js";
import { renderTable } from "./table.js";

/** The contents of the panels above and under the timeline. */

/** @typedef {{label: string, start_ns: number, duration_ns: number, at: number, count: number}} AlignedStep */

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
  if (event.hidden_arrows)
    related.push(el("button", { disabled: true }, `and ${event.hidden_arrows} more`));
  const args = Object.entries(parseArgs(event.args)).map(([name, value]) => [
    name,
    typeof value === "string" ? value : JSON.stringify(value),
  ]);
  // The stack has a line of its own.
  const shown = args.filter(([name]) => !(event.stack && name === "Call stack"));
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
    ...shown,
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

/**
 * @param {any} totals With figures named `old_…` if an older run is shown too.
 * @param {number} length @param {number} summed The captures in the sums, of the `open` ones in range.
 * @param {number} open @param {import("./dom.js").Router} router
 */
export function rangeTotals(totals, length, summed, open, router) {
  const sides = "old_busy_ns" in totals ? ["", "old_"] : [""];
  const shares = sides
    .filter((side) => totals[`${side}busy_ns`])
    .map((side) => {
      const whole = length * (totals[`${side}captures`] ?? summed);
      const share = Math.round((100 * totals[`${side}busy_ns`]) / whole);
      return `${share}% of it${side && " in the older run"}`;
    });
  const busy = shares.length ? `; a device is busy for ${shares.join(", and ")}` : "";
  const figures = sides.flatMap((side) => [
    { heading: `${side}calls`, title: `${side && "old "}calls`, text: false },
    { heading: `${side}total_ns`, title: side ? "old time" : "time in range", text: false },
  ]);
  const first = summed < open ? `the first ${summed} of ` : "";
  const table = {
    title: `${formatTime(length)} marked${busy}`,
    lines: open > sides.length ? [`Summed over ${first}the ${open} open captures.`] : [],
    columns: [...["name", "kind"].map((title) => ({ title, text: true })), ...figures],
    rows: totals.rows.map((/** @type {any} */ row) => {
      const values = figures.map(({ heading }) => row[heading]);
      const texts = values.map((value, at) => (at % 2 ? formatTime(value) : String(value)));
      return { cells: [row.name, row.kind, ...texts], keys: [row.name, row.kind, ...values] };
    }),
    total: totals.total ?? totals.rows.length,
  };
  return renderTable(table, router, "range");
}

/**
 * The controls that choose which steps of two runs start together.
 * @param {AlignedStep[]} steps @param {import("./dom.js").Router} router
 */
export function alignment(steps, router) {
  /** @param {string} text @param {string} title @param {number[]} moves */
  function button(text, title, moves) {
    const [align, old_align] = steps.map((step, side) => step.at + moves[side]);
    const disabled = [align, old_align].some((at, side) => at < 0 || at >= steps[side].count);
    const afresh = { from: null, to: null, range: null, event: null, hit: null };
    const onclick = () => router.go({ align, old_align, ...afresh });
    return el("button", { type: "button", title, "aria-label": title, disabled, onclick }, text);
  }
  /** @param {number} side @param {string} name */
  const controls = (side, name) => [
    el("span", { class: "dim" }, name),
    button("‹", `${name}: previous step`, side ? [0, -1] : [-1, 0]),
    el("b", {}, `${steps[side].label}, ${formatTime(steps[side].duration_ns)}`),
    button("›", `${name}: next step`, side ? [0, 1] : [1, 0]),
  ];
  return el(
    "div",
    { class: "bar aligned" },
    ...controls(0, "This run"),
    ...controls(1, "Older run"),
    el("span", { class: "dim" }, "Both"),
    button("‹", "Both: previous step", [-1, -1]),
    button("›", "Both: next step", [1, 1]),
  );
}
