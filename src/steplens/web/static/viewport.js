import { palette } from "./dom.js";
import { CRITICAL, GUTTER, MATCHES, paint, RULER } from "./paint.js";

const MIN_SPAN_NS = 100;
const MAX_SPAN_NS = 1e15;
const MAX_WIDTH_PIXELS = 8192;
const SAVE_DELAY_MS = 150;

/** @param {string} text */
const decodeBase64 = (text) => Uint8Array.from(atob(text), (each) => each.charCodeAt(0)).buffer;

/** Keeps the canvas and the address in step with the view, with one request under way at a time. */
export class Viewport {
  /** @param {HTMLCanvasElement} canvas @param {import("./dom.js").Source} source @param {import("./dom.js").Router} router @param {import("./rows.js").Rows} rows @param {(error: Error) => void} fail @param {HTMLElement} pathRemark Says in which steps the critical path is known. */
  constructor(canvas, source, router, rows, fail, pathRemark) {
    this.canvas = canvas;
    this.source = source;
    this.router = router;
    this.fail = fail;
    this.pathRemark = pathRemark;
    /** @type {import("./paint.js").Scene} */
    this.scene = {
      rows,
      start: 0,
      end: 1,
      scroll: 0,
      width: 0,
      height: 0,
      picture: null,
      selection: null,
      range: null,
      colours: palette(document.body),
    };
    this.isFetching = this.isStale = this.isClosed = false;
    this.frame = this.saveTimer = 0;
  }

  /** @param {number} start @param {number} end */
  show(start, end) {
    const length = Math.min(Math.max(end - start, MIN_SPAN_NS), MAX_SPAN_NS);
    this.scene.start = Math.round((start + end - length) / 2);
    this.scene.end = this.scene.start + Math.round(length);
    this.refresh();
  }

  /** Shows a span, with `room` times its length on each side. @param {number} start @param {number} length @param {number} room */
  frameOn(start, length, room) {
    const margin = Math.max(length, 1000) * room;
    this.show(start - margin, start + length + margin);
  }

  /** @param {number} factor @param {number} about */
  zoom(factor, about = (this.scene.start + this.scene.end) / 2) {
    const { start, end } = this.scene;
    if (factor < 1 && end - start <= MIN_SPAN_NS) return;
    this.show(about - (about - start) * factor, about + (end - about) * factor);
  }

  /** @param {number} right In pixels. @param {number} down */
  pan(right, down) {
    const { start, end, width } = this.scene;
    const shift = (right / (width - GUTTER)) * (end - start);
    this.scene.scroll += down;
    this.show(start + shift, end + shift);
  }

  refresh() {
    const { scene, canvas } = this;
    if (this.isClosed) return;
    scene.colours = palette(canvas.parentElement ?? document.body);
    scene.width = Math.max(canvas.clientWidth, GUTTER + 50);
    scene.height = canvas.clientHeight;
    scene.scroll = Math.round(
      Math.max(Math.min(scene.scroll, scene.rows.height + RULER - scene.height), 0),
    );
    this.isStale = true;
    canvas.dataset.current = "false";
    this.draw();
    this.fetch().catch(this.fail);
    clearTimeout(this.saveTimer);
    this.saveTimer = setTimeout(() => this.saveView(), SAVE_DELAY_MS);
  }

  saveView() {
    const { start, end, scroll, rows } = this.scene;
    if (this.isClosed) return;
    this.router.replace({
      from: start,
      to: end,
      scroll: scroll || null,
      toggled: [...rows.toggled].join(","),
      show: null,
    });
  }

  draw() {
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => {
      const { canvas, scene } = this;
      [canvas.width, canvas.height] = [scene.width, scene.height].map((size) =>
        Math.round(size * devicePixelRatio),
      );
      const ctx = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
      ctx.scale(devicePixelRatio, devicePixelRatio);
      paint(ctx, scene);
      canvas.dataset.current = String(!this.isStale && !this.isFetching);
    });
  }

  async fetch() {
    while (this.isStale && !this.isFetching && !this.isClosed) {
      const { start, end, scroll, height, rows } = this.scene;
      const width = Math.min(this.scene.width - GUTTER, MAX_WIDTH_PIXELS);
      const lanes = rows.lanesBetween(scroll, scroll + height);
      const [search, of, rank, steps] = ["search", "of", "rank", "steps"].map(this.router.read);
      const critical = Boolean(this.router.read("critical"));
      // Evidence is outlined, since what lies around it is part of the case.
      const outlines = of.startsWith('{"finding"') ? MATCHES : 0;
      const marks = ((search || of ? MATCHES : 0) & ~outlines) | (critical ? CRITICAL : 0);
      /** @type {Record<string, string>} */
      const wanted = search || of ? { search, of, rank, steps } : {};
      this.isStale = false;
      this.isFetching = true;
      try {
        /** @type {{lanes: any[], path?: any[][], path_remark?: string}} */
        const reply = lanes
          ? await this.source("slices", { lanes, start, end, width, critical, ...wanted })
          : { lanes: [] };
        const { lanes: sent, path = [], path_remark } = reply;
        const isInView = path.some(([, , first, last]) => first < end && last > start);
        this.pathRemark.textContent = path_remark
          ? `${path_remark}${isInView ? "" : "; none of it is in view"}`
          : "";
        const decoded = sent.map(
          ({ lane, slices, levels, labels }) =>
            /** @type {const} */ ([
              lane,
              levels === undefined
                ? { view: new DataView(decodeBase64(slices)), labels }
                : { levels: new Float32Array(decodeBase64(levels)) },
            ]),
        );
        this.scene.picture = {
          start,
          end,
          width,
          marks,
          outlines,
          path,
          lanes: new Map(/** @type {any} */ (decoded)),
        };
      } finally {
        this.isFetching = false;
      }
      this.draw();
    }
  }
}
