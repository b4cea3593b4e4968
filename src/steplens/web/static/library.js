/** The runs that the server lists, and what is shown of them before one is open. */

import { fetchJson, router } from "./address.js";
import { formatBytes } from "./format.js";

/** @type {{folder: string, rows: any[]}} */
export const library = { folder: "", rows: [] };
/** @type {Record<string, string>} */
const STATES = {
  unread: "",
  writing: "still being written",
  incomplete: "incomplete: a file is cut short",
};

/** Returns whether anything has changed. */
export async function listRuns() {
  const { folder, rows } = await fetchJson("runs");
  const isNew = JSON.stringify(rows) !== JSON.stringify(library.rows);
  Object.assign(library, { folder, rows });
  return isNew;
}

/** @param {string} name */
export const runTitle = (name) => (name === "." ? library.folder : name);
/** @param {string} name */
export const findRun = (name) => library.rows.find((row) => row.name === name);
export const currentRun = () => findRun(router.read("run"));
/** The run, and the older one that it is compared with. */
export function runsInView() {
  const keys = ["run", router.read("page") === "compare" ? "old" : "below"];
  return keys.flatMap((key) => findRun(router.read(key)) ?? []);
}

/** The blocks of the list of runs. */
export function runList() {
  if (!library.rows.length) {
    const advice = "They appear here as their traces do. Try: steplens record -- python train.py";
    return [{ type: "empty", text: `No runs in ${library.folder} yet`, lines: [advice] }];
  }
  const rows = library.rows.map((run) => {
    const date = run.modified_ns ? new Date(run.modified_ns / 1e6) : null;
    const status = (run.state !== "writing" && run.error) || (STATES[run.state] ?? run.state);
    const changed = date?.toLocaleString() ?? "-";
    const whole = { rank: null, steps: null, step_marker: null, partial: null, old: null };
    return {
      cells: [runTitle(run.name), String(run.files), formatBytes(run.bytes), changed, status],
      keys: [run.name, run.files, run.bytes, date?.toISOString() ?? null, status],
      link: { page: run.monitored ? "live" : "overview", run: run.name, ...whole },
    };
  });
  const columns = ["run", "files", "size", "changed", "state"].map((title) => ({
    title,
    heading: title === "size" ? "size_bytes" : title,
    text: ["run", "state"].includes(title),
  }));
  const marked = [...library.rows.keys()].filter((at) =>
    ["writing", "incomplete", "failed"].includes(library.rows[at].state),
  );
  const title = `Runs in ${library.folder}`;
  return [{ type: "table", title, columns, rows, marked, total: rows.length, tall: true }];
}
