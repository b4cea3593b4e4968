import { el, palette } from "./dom.js";

/** @type {Promise<any> | undefined} */
let loading;

/** Loads Plotly on first use, since it is large. A report has it inline. */
function plotly() {
  const global = /** @type {any} */ (window);
  loading ??= new Promise((resolve, reject) => {
    if (global.Plotly) return resolve(global.Plotly);
    const onload = () => resolve(global.Plotly);
    document.head.append(el("script", { src: "static/plotly.js", onload, onerror: reject }));
  });
  return loading;
}

/**
 * @param {{figure: {data: any[], layout: any}, links?: any[] | null}} block
 * @param {import("./dom.js").Router} router
 * @param {string} [id] Under this name its zoom and its hidden series are kept in the address.
 */
export function renderFigure({ figure, links }, router, id = "") {
  const holder = el("div", { class: "figure" });
  holder.style.height = `${figure.layout.height}px`;
  plotly().then(async (Plotly) => {
    // It can only be measured once it is in the page.
    await new Promise(requestAnimationFrame);
    if (!holder.isConnected) return;
    const colours = palette(holder);
    const axis = { gridcolor: colours.line, zerolinecolor: colours.line };
    const layout = {
      ...figure.layout,
      xaxis: { ...axis, ...figure.layout.xaxis },
      yaxis: { ...axis, ...figure.layout.yaxis },
      paper_bgcolor: colours.card,
      plot_bgcolor: colours.card,
      font: { color: colours.text, family: "system-ui, sans-serif", size: 12 },
    };
    const config = { displayModeBar: false, responsive: true, showTips: false };
    const hidden = router.read(`hide${id}`).split(",");
    const data = figure.data.map((trace, at) => ({
      ...trace,
      ...(hidden.includes(String(at)) && { visible: "legendonly" }),
      ...(trace.type === "icicle" && { level: router.read(`level${id}`) }),
    }));
    const plot = await Plotly.newPlot(holder, data, layout, config);
    await keepView(Plotly, plot, router, id);
    holder.classList.toggle("linked", Boolean(links));
    plot.on("plotly_click", (/** @type {any} */ event) => {
      const { pointNumber: at, curveNumber } = event.points[0];
      const [list, place] = Array.isArray(at) ? at : [curveNumber, at];
      const link = links?.some(Array.isArray) ? links[list]?.[place] : links?.[place];
      if (link) router.go(link);
    });
    holder.dataset.drawn = "true";
  });
  return holder;
}

/**
 * Zooms a figure as the address says, and writes there what the user then does to it.
 * @param {any} Plotly @param {any} plot @param {import("./dom.js").Router} router @param {string} id
 */
async function keepView(Plotly, plot, router, id) {
  const ends = router.read(`zoom${id}`).split(":").map(Number);
  if (ends.length === 4 && ends.every(Number.isFinite))
    await Plotly.relayout(plot, { "xaxis.range": ends.slice(0, 2), "yaxis.range": ends.slice(2) });
  plot.on("plotly_relayout", (/** @type {object} */ change) => {
    const keys = Object.keys(change);
    const { xaxis, yaxis } = plot.layout;
    const zoom = [...(xaxis.range ?? []), ...(yaxis.range ?? [])].map((end) => +end.toPrecision(8));
    if (keys.some((key) => key.includes("range[")))
      router.replace({ [`zoom${id}`]: zoom.join(":") });
    else if (keys.some((key) => key.endsWith("range"))) router.replace({ [`zoom${id}`]: null });
  });
  plot.on("plotly_restyle", () => {
    const hidden = [...plot.data.keys()].filter((at) => plot.data[at].visible === "legendonly");
    router.replace({ [`hide${id}`]: hidden.join(",") });
  });
  plot.on("plotly_icicleclick", (/** @type {any} */ event) =>
    router.replace({ [`level${id}`]: event.nextLevel ?? null }),
  );
}

/** Removes the window listeners that Plotly keeps for each figure. @param {Element} parent */
export function dropFigures(parent) {
  for (const each of parent.querySelectorAll(".figure[data-drawn]")) {
    /** @type {any} */ (window).Plotly.purge(each);
  }
}
