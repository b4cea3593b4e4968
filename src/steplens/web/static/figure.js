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
 */
export function renderFigure({ figure, links }, router) {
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
    const plot = await Plotly.newPlot(holder, figure.data, layout, config);
    plot.on("plotly_click", (/** @type {any} */ event) => {
      const at = event.points[0].pointNumber;
      const link = Array.isArray(at) ? links?.[at[0]][at[1]] : links?.[at];
      if (link) router.go(link);
    });
    holder.dataset.drawn = "true";
  });
  return holder;
}

/** Removes the window listeners that Plotly keeps for each figure. @param {Element} parent */
export function dropFigures(parent) {
  for (const each of parent.querySelectorAll(".figure[data-drawn]")) {
    /** @type {any} */ (window).Plotly.purge(each);
  }
}
