import { el, linkTo, noteLines, remarks } from "./dom.js";

/** @typedef {{cells: string[], keys: (string | number | null)[], link?: import("./dom.js").Link | null}} Row */
/** @typedef {{title: string, columns: {title: string, text: boolean, heading?: string}[], rows: Row[], total: number, is_endless?: boolean, csv?: string, csv_rows?: number, lines?: string[], notes?: any[], wraps?: boolean, tall?: boolean, marked?: number[], folded?: boolean}} Table */

const MAX_INITIAL_ROWS = 200;
const MAX_FOLDED_ROWS = 5;
const MIN_ROWS_FOR_FILTER = 8;

/** @param {number} number */
const count = (number) => number.toLocaleString("en");

/**
 * @param {Table} table
 * @param {import("./dom.js").Router} router
 * @param {string} id Under this name its order, filter and length are kept in the address.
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
    table.columns.findIndex((c) => c.text && !["phase", "group", "role"].includes(c.title)),
    0,
  );
  let order = Math.trunc(Number(router.read(`sort${id}`))) || 0;
  if (Math.abs(order) > table.columns.length) order = 0;
  let filter = router.read(`find${id}`);
  let maxRows = table.folded ? MAX_FOLDED_ROWS : MAX_INITIAL_ROWS;
  if (router.read(`all${id}`)) maxRows = Infinity;
  const total = `${table.is_endless ? "over " : ""}${count(table.total)}`;
  const isCut = table.total > table.rows.length;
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
      const link = at === linked && row.link && linkTo(router, row.link, text);
      const isText = table.columns[at].text;
      const title = isText ? String(row.keys[at] ?? "") : null;
      // The end of a path tells it from others, so that is the part to keep.
      if (isText && /^[^ /]*\/.*\//.test(text))
        return el("td", { class: "text path", title }, el("bdi", {}, link || text));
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
    const matches = `${count(rows.length)} of ${count(table.rows.length)} rows match. `;
    footer.replaceChildren(filter ? matches : "");
    if (rows.length > maxRows) {
      const more = () => {
        maxRows = Infinity;
        router.replace({ [`all${id}`]: 1 });
        fill();
      };
      footer.append(
        el("button", { type: "button", onclick: more }, `Show all ${count(rows.length)}`),
        " ",
      );
    }
    if (isCut) {
      const only = filter || order ? ", and only they are filtered and sorted" : "";
      footer.append(`These are the first ${count(table.rows.length)} of ${total} rows${only}.`);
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
  const csvRows = table.csv ? table.csv_rows : isCut && table.rows.length;
  const name = `${table.title.toLowerCase().match(/\w+/g)?.slice(0, 6).join("-") ?? "table"}`;
  const download = `${name}${csvRows ? `-first-${csvRows}-rows` : ""}.csv`;
  fill();
  return el(
    "section",
    { class: `card${table.wraps ? " wraps" : ""}${table.tall ? " tall" : ""}` },
    el(
      "div",
      { class: "bar" },
      el("h2", {}, table.title),
      table.total >= MIN_ROWS_FOR_FILTER && el("span", { class: "dim" }, `${total} rows`),
      table.rows.length >= MIN_ROWS_FOR_FILTER && search,
      el(
        "a",
        { href: table.csv ?? csvOf(table), download },
        csvRows ? `CSV of the first ${count(csvRows)} rows` : "CSV",
      ),
    ),
    ...remarks(table.lines, router),
    ...noteLines(table.notes, router),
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
  const headings = table.columns.map((column) => column.heading ?? column.title);
  const lines = [headings, ...table.rows.map((row) => row.keys)];
  const text = lines.map((line) => `${line.map(cell).join(",")}\n`).join("");
  return `data:text/csv;charset=utf-8,${encodeURIComponent(text)}`;
}
