import { el, remarks } from "./dom.js";

/** @typedef {{cells: string[], keys: (string | number | null)[], link?: import("./dom.js").Link | null}} Row */
/** @typedef {{title: string, columns: {title: string, text: boolean}[], rows: Row[], total: number, csv?: string, lines?: string[], wraps?: boolean, marked?: number[], folded?: boolean}} Table */

const MAX_INITIAL_ROWS = 200;
const MAX_FOLDED_ROWS = 5;
const MIN_ROWS_FOR_FILTER = 8;

/**
 * @param {Table} table
 * @param {import("./dom.js").Router} router
 * @param {string} id Under this name its order and filter are kept in the address.
 */
export function renderTable(table, router, id) {
  const body = el("tbody");
  const footer = el("p", { class: "dim" });
  const heads = table.columns.map((column, at) =>
    el(
      "th",
      { class: column.text ? "text" : null, scope: "col" },
      el("button", { type: "button", onclick: () => sortBy(at) }, column.title || "…"),
    ),
  );
  const linked = Math.max(
    table.columns.findIndex((c) => c.text && c.title !== "phase"),
    0,
  );
  let order = Number(router.read(`sort${id}`)) || 0;
  let filter = router.read(`find${id}`);
  let maxRows = table.folded ? MAX_FOLDED_ROWS : MAX_INITIAL_ROWS;
  const marked = new Set(table.marked?.map((at) => table.rows[at]));

  /** @param {number} at */
  function sortBy(at) {
    const first = table.columns[at].text ? at + 1 : -(at + 1);
    order = order === first ? -first : first;
    router.replace({ [`sort${id}`]: order });
    fill();
  }

  /** @param {Row} row */
  function line(row) {
    const cells = row.cells.map((text, at) => {
      const link = at === linked && row.link && el("a", { href: router.href(row.link) }, text);
      const isText = table.columns[at].text;
      const title = isText ? String(row.keys[at] ?? "") : null;
      return el("td", { class: isText ? "text" : null, title }, link || text);
    });
    return el("tr", { class: marked.has(row) ? "marked" : null }, ...cells);
  }

  function fill() {
    const wanted = filter.toLowerCase();
    const rows = table.rows.filter((row) =>
      row.keys.some((key, at) =>
        `${table.columns[at].text ? key : ""}${row.cells[at]}`.toLowerCase().includes(wanted),
      ),
    );
    const at = Math.abs(order) - 1;
    if (order) rows.sort((a, b) => compareKeys(a.keys[at], b.keys[at], Math.sign(order)));
    for (const [place, head] of heads.entries()) {
      head.ariaSort = place !== at ? null : order > 0 ? "ascending" : "descending";
    }
    body.replaceChildren(...rows.slice(0, maxRows).map(line));
    footer.replaceChildren(rows.length ? "" : "No row matches.");
    if (rows.length > maxRows) {
      const more = () => {
        maxRows = Infinity;
        fill();
      };
      footer.append(
        el("button", { type: "button", onclick: more }, `Show all ${rows.length}`),
        " ",
      );
    }
    if (table.total > table.rows.length) {
      footer.append(`These are the first ${table.rows.length} of ${table.total} rows.`);
    }
  }

  const search = el("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": `Filter ${table.title}`,
    value: filter,
    oninput: () => {
      filter = search.value;
      router.replace({ [`find${id}`]: filter });
      fill();
    },
  });
  fill();
  return el(
    "section",
    { class: table.wraps ? "card wraps" : "card" },
    el(
      "div",
      { class: "bar" },
      el("h2", {}, table.title),
      table.rows.length >= MIN_ROWS_FOR_FILTER && search,
      el("a", { href: table.csv ?? csvOf(table), download: table.csv ? true : "table.csv" }, "CSV"),
    ),
    ...remarks(table.lines),
    el("div", { class: "scroll" }, el("table", {}, el("thead", {}, el("tr", {}, ...heads)), body)),
    footer,
  );
}

/**
 * Compares two sort keys. Nulls come last in both directions.
 * @param {string | number | null} a
 * @param {string | number | null} b
 * @param {number} sign
 */
function compareKeys(a, b, sign) {
  if (a === null || b === null) return Number(a === null) - Number(b === null);
  return sign * (a < b ? -1 : Number(a > b));
}

/**
 * A CSV data URL for a table that has no route. Text that a spreadsheet would run gets a leading quote.
 * @param {Table} table
 */
function csvOf(table) {
  /** @param {string | number | null} key */
  const cell = (key) =>
    typeof key === "string"
      ? `"${key.replace(/^(?=\s*[=+\-@])/, "'").replaceAll('"', '""')}"`
      : (key ?? "");
  const lines = [table.columns.map((column) => column.title), ...table.rows.map((row) => row.keys)];
  const text = lines.map((line) => `${line.map(cell).join(",")}\n`).join("");
  return `data:text/csv;charset=utf-8,${encodeURIComponent(text)}`;
}
