import { formatBytes, formatInstant, formatTime } from "./format.js";
import { LANE } from "./rows.js";

/** @typedef {{view?: DataView, levels?: Float32Array, labels?: Record<number, string>}} Lane */
/** @typedef {{start: number, end: number, width: number, lanes: Map<string, Lane>, marks: number, outlines: number, path: any[][]}} Picture What the server last sent. Slices without all the flags of `marks` fade. */
/** @typedef {{part: number, start_ns: number, duration_ns: number, place: number[] | null, arrows: any[][]}} Selection */
/**
 * @typedef {object} Scene
 * @property {import("./rows.js").Rows} rows
 * @property {number} start
 * @property {number} end
 * @property {number} scroll
 * @property {number} width
 * @property {number} height
 * @property {Picture | null} picture
 * @property {Selection | null} selection
 * @property {number[] | null} range
 * @property {number[]} [held] The only stretch of which the source has everything.
 * @property {ReturnType<typeof import("./dom.js").palette>} colours
 */

export const GUTTER = 210;
export const RULER = 24;
export const MATCHES = 64;
export const CRITICAL = 128;
const SLICE_BYTES = 16;
const SHADES = 6;
const HATCH_PIXELS = 9;
const TICK_PIXELS = 130;
/** Kernel, collective, copy, loader, op, runtime call, module, Python, annotation, step. */
const HUES = [
  [157, 48],
  [268, 62],
  [190, 58],
  [9, 78],
  [217, 72],
  [40, 80],
  [325, 50],
  [75, 28],
  [220, 16],
  [220, 22],
];
const FILLS = HUES.flatMap(([hue, saturation]) =>
  Array.from(
    { length: SHADES },
    (_, shade) => `hsl(${hue + 4 * shade - 10} ${saturation}% ${57 + ((shade * 7) % 16)}%)`,
  ),
);

/** @param {Scene} scene @param {number} time */
export const xOf = (scene, time) =>
  GUTTER + ((time - scene.start) / (scene.end - scene.start)) * (scene.width - GUTTER);
/** @param {Scene} scene @param {number} x */
export const timeAt = (scene, x) =>
  scene.start + ((x - GUTTER) / (scene.width - GUTTER)) * (scene.end - scene.start);

/** Whether this is the heading of a capture that lies wholly outside the view. @param {Scene} scene @param {import("./rows.js").Row} row */
export function isOutOfView(scene, row) {
  const { start_ns, end_ns } = scene.rows.parts[row.part];
  return !row.track && !row.isMinor && (start_ns > scene.end || end_ns < scene.start);
}

/**
 * The slices of one lane, in canvas pixels. The last response is stretched until the next comes.
 * @param {Scene} scene @param {string} key
 */
export function* slicesOf(scene, key) {
  const { picture } = scene;
  const lane = picture?.lanes.get(key);
  if (!picture || !lane?.view) return;
  const left = xOf(scene, picture.start);
  const scale = (xOf(scene, picture.end) - left) / picture.width;
  for (let at = 0, view = lane.view; at < view.byteLength; at += SLICE_BYTES) {
    yield {
      x0: left + view.getFloat32(at, true) * scale,
      x1: left + view.getFloat32(at + 4, true) * scale,
      event: view.getInt32(at + 8, true),
      count: view.getUint16(at + 12, true),
      busy: view.getUint8(at + 14) / 255,
      look: view.getUint8(at + 15),
      label: lane.labels?.[at / SLICE_BYTES],
    };
  }
}

/** @param {CanvasRenderingContext2D} ctx @param {Scene} scene */
export function paint(ctx, scene) {
  ctx.font = "11px system-ui, sans-serif";
  ctx.textBaseline = "middle";
  ctx.fillStyle = scene.colours.card;
  ctx.fillRect(0, 0, scene.width, scene.height);
  const top = RULER - scene.scroll;
  const rows = scene.rows.list.filter(
    (row) => row.y + row.height > scene.scroll && row.y + top < scene.height,
  );
  const ticks = ticksOf(scene);
  ctx.fillStyle = scene.colours.line;
  for (const time of ticks.times)
    ctx.fillRect(Math.round(xOf(scene, time)), RULER, 1, scene.height);
  for (const row of rows) {
    if (row.track && !row.track.lanes) paintCounter(ctx, scene, row, row.y + top);
    for (let lane = 0; lane < row.lanes; lane++)
      paintLane(
        ctx,
        scene,
        `${row.key}:${lane}`,
        row.y + top + lane * LANE,
        row.track?.kind !== "steps",
      );
  }
  for (const row of rows) if (!row.track) paintTitle(ctx, scene, row, row.y + top);
  ctx.save();
  ctx.beginPath();
  ctx.rect(GUTTER, RULER, scene.width, scene.height);
  ctx.clip();
  paintLeftOut(ctx, scene);
  paintPath(ctx, scene, top);
  paintSelection(ctx, scene, top);
  ctx.restore();
  for (const row of rows) if (row.track) paintTitle(ctx, scene, row, row.y + top);
  paintRuler(ctx, scene, ticks);
}

/** @param {Scene} scene */
function ticksOf(scene) {
  const least = Math.max(((scene.end - scene.start) * TICK_PIXELS) / (scene.width - GUTTER), 1);
  const power = 10 ** Math.floor(Math.log10(least));
  const step = power * ([1, 2, 5].find((each) => each * power >= least) ?? 10);
  const times = [];
  for (let time = Math.ceil(scene.start / step) * step; time < scene.end; time += step)
    times.push(time + 0);
  return { step, times };
}

/** @param {CanvasRenderingContext2D} ctx @param {Scene} scene @param {string} key @param {number} y @param {boolean} mayFade */
function paintLane(ctx, scene, key, y, mayFade) {
  if (y + LANE < RULER || y > scene.height) return;
  const marks = (mayFade && scene.picture?.marks) || 0;
  const outlined = [];
  for (const { x0, x1, count, busy, look, label } of slicesOf(scene, key)) {
    const left = Math.max(x0, GUTTER);
    const right = Math.min(x1, scene.width);
    if (right < left) continue;
    const fade = (look & marks) === marks ? 1 : 0.18;
    // A sparse stretch must not look full.
    ctx.globalAlpha = fade * (count > 1 ? 0.35 + 0.65 * busy : 1);
    ctx.fillStyle = FILLS[look % MATCHES];
    const width = Math.max(right - left - (right - left > 4 ? 1 : 0), 1);
    ctx.fillRect(left, y + 1, width, LANE - 1);
    if (look & (scene.picture?.outlines ?? 0)) outlined.push([left, width]);
    if (label && width > 20) {
      ctx.fillStyle = fade === 1 ? "#141a24" : scene.colours.text;
      ctx.globalAlpha = fade === 1 ? 1 : 0.45;
      ctx.fillText(truncateToFit(ctx, label, width - 8), left + 4, y + 1 + LANE / 2);
    }
  }
  ctx.globalAlpha = 1;
  ctx.strokeStyle = scene.colours.bad;
  ctx.lineWidth = 2;
  for (const [left, width] of outlined) ctx.strokeRect(left - 1, y + 1, width + 2, LANE - 1);
}

/** Hatches what the source lacks, which would otherwise look idle. @param {CanvasRenderingContext2D} ctx @param {Scene} scene */
function paintLeftOut(ctx, scene) {
  if (!scene.held) return;
  const [first, last] = scene.held.map((time) =>
    Math.min(Math.max(xOf(scene, time), GUTTER), scene.width),
  );
  for (const [left, right] of [
    [GUTTER, first],
    [last, scene.width],
  ]) {
    ctx.save();
    ctx.beginPath();
    ctx.rect(left, RULER, right - left, scene.height);
    ctx.clip();
    ctx.beginPath();
    for (let x = left - scene.height; x < right; x += HATCH_PIXELS) {
      ctx.moveTo(x, scene.height);
      ctx.lineTo(x + scene.height, 0);
    }
    ctx.strokeStyle = ctx.fillStyle = scene.colours.dim;
    ctx.lineWidth = 1;
    ctx.globalAlpha = 0.4;
    ctx.stroke();
    ctx.globalAlpha = 1;
    ctx.fillText("Left out", left + 8, RULER + 12);
    ctx.restore();
  }
}

/** A line along the top of each track that the critical path is on. @param {CanvasRenderingContext2D} ctx @param {Scene} scene @param {number} top */
function paintPath(ctx, scene, top) {
  const heights = new Map(scene.rows.list.map((row) => [row.key, top + row.y + 1]));
  /** @param {number} time */
  const clamped = (time) => Math.max(Math.min(xOf(scene, time), 1e5), -1e5);
  ctx.beginPath();
  let isDown = false;
  for (const [part, track, start, end, isJoined] of scene.picture?.path ?? []) {
    const y =
      heights.get(`${part}:${track}`) ?? heights.get(`${part}:more`) ?? heights.get(`${part}`);
    if (y !== undefined) {
      if (isJoined && isDown) ctx.lineTo(clamped(start), y);
      else ctx.moveTo(clamped(start), y);
      ctx.lineTo(clamped(end), y);
    }
    isDown = y !== undefined;
  }
  ctx.strokeStyle = scene.colours.path;
  ctx.lineJoin = "round";
  ctx.lineWidth = 2;
  ctx.stroke();
}

/** @param {CanvasRenderingContext2D} ctx @param {string} text @param {number} room */
function truncateToFit(ctx, text, room) {
  const width = ctx.measureText(text).width;
  return width <= room
    ? text
    : `${text.slice(0, Math.max(Math.floor((text.length * room) / width) - 2, 1))}…`;
}

/** @param {CanvasRenderingContext2D} ctx @param {Scene} scene @param {import("./rows.js").Row} row @param {number} y */
function paintCounter(ctx, scene, row, y) {
  const { picture } = scene;
  const levels = picture?.lanes.get(`${row.key}:0`)?.levels;
  if (!picture || !levels) return;
  const left = xOf(scene, picture.start);
  const room = row.height - 6;
  const each = (xOf(scene, picture.end) - left) / levels.length;
  ctx.fillStyle = FILLS[4 * SHADES + 2];
  for (const [at, level] of levels.entries()) {
    const height = (room * level) / (row.track?.highest || 1);
    if (height > 0) ctx.fillRect(left + at * each, y + 2 + room - height, each + 0.6, height);
  }
}

/** @param {CanvasRenderingContext2D} ctx @param {Scene} scene @param {number} top */
function paintSelection(ctx, scene, top) {
  const { selection, range, rows, colours } = scene;
  /** @param {number} start @param {number} end @param {string} colour @param {number} alpha */
  const shade = (start, end, colour, alpha) => {
    const left = Math.max(xOf(scene, start), -1);
    const right = Math.min(xOf(scene, end), scene.width);
    ctx.fillStyle = colour;
    ctx.globalAlpha = alpha;
    if (right >= left) ctx.fillRect(left, RULER, Math.max(right - left, 1.5), scene.height);
    ctx.globalAlpha = 1;
  };
  if (rows.alignedAt !== undefined) shade(rows.alignedAt, rows.alignedAt, colours.accent, 1);
  if (range) shade(range[0], range[1], colours.accent, 0.14);
  if (!selection) return;
  const { start_ns, duration_ns, place } = selection;
  // An event with no slice of its own, such as an allocation, is a line across all tracks.
  if (!place || !duration_ns) shade(start_ns, start_ns, colours.bad, 1);
  else if (scene.picture?.outlines) shade(start_ns, start_ns + duration_ns, colours.bad, 0.1);
  /** @param {{start_ns: number, place: number[] | null}} point */
  const where = ({ start_ns, place }) => [
    xOf(scene, start_ns),
    top + ((place && rows.yOf(selection.part, place)) ?? NaN),
  ];
  const [x, y] = where(selection);
  ctx.strokeStyle = ctx.fillStyle = colours.text;
  ctx.lineWidth = 2;
  ctx.strokeRect(
    x,
    y + 1,
    Math.max(xOf(scene, selection.start_ns + selection.duration_ns) - x, 2),
    LANE - 1,
  );
  ctx.lineWidth = 1.25;
  for (const [[x0, y0], [x1, y1]] of selection.arrows.map((arrow) => arrow.map(where))) {
    const from = y0 + LANE / 2;
    const to = y1 + LANE / 2;
    const bend = Math.max((x1 - x0) / 2, 20);
    ctx.beginPath();
    ctx.moveTo(x0, from);
    ctx.bezierCurveTo(x0 + bend, from, x1 - bend, to, x1, to);
    ctx.stroke();
    ctx.beginPath();
    for (const [dx, dy] of [
      [0, 0],
      [-7, -4],
      [-7, 4],
    ])
      ctx.lineTo(x1 + dx, to + dy);
    ctx.fill();
  }
}

/** @param {CanvasRenderingContext2D} ctx @param {Scene} scene @param {import("./rows.js").Row} row @param {number} y */
function paintTitle(ctx, scene, row, y) {
  const { colours } = scene;
  const isHeading = !row.track && !row.isMinor;
  ctx.fillStyle = isHeading ? colours.wash : colours.card;
  ctx.fillRect(0, y, row.track ? GUTTER : scene.width, row.height);
  ctx.fillStyle = colours.line;
  ctx.fillRect(0, y + row.height - 1, scene.width, 1);
  ctx.fillStyle = row.isMinor ? colours.dim : colours.text;
  ctx.font = `${isHeading ? "600 " : ""}12px system-ui, sans-serif`;
  const indent = isHeading ? 20 : 26;
  const middle = Math.max(y, Math.min(RULER, y + row.height - LANE)) + 11;
  if (row.isOpen !== null) ctx.fillText(row.isOpen ? "▾" : "▸", indent - 12, middle);
  ctx.fillText(truncateToFit(ctx, row.title, GUTTER - indent - 8), indent, middle);
  if (row.remark && !isOutOfView(scene, row)) ctx.fillText(row.remark, GUTTER + 8, middle);
  if (isOutOfView(scene, row)) {
    ctx.fillStyle = colours.accent;
    const start = formatTime(scene.rows.parts[row.part].start_ns);
    ctx.fillText(`Out of view, at ${start}. Click to go there.`, GUTTER + 8, middle);
  }
  if (row.track?.highest) {
    ctx.fillStyle = colours.dim;
    const { highest, kind } = row.track;
    ctx.fillText(
      `up to ${kind === "memory" ? formatBytes(highest) : highest.toPrecision(3)}`,
      indent,
      y + 28,
    );
  }
}

/** @param {CanvasRenderingContext2D} ctx @param {Scene} scene @param {{step: number, times: number[]}} ticks */
function paintRuler(ctx, scene, { step, times }) {
  const { colours, rows } = scene;
  ctx.fillStyle = colours.page;
  ctx.fillRect(0, 0, scene.width, RULER);
  ctx.fillStyle = colours.dim;
  ctx.font = "11px system-ui, sans-serif";
  ctx.fillText(`${formatTime(scene.end - scene.start)} in view`, 16, RULER / 2);
  for (const time of times) {
    ctx.fillRect(Math.round(xOf(scene, time)), RULER - 6, 1, 6);
    ctx.fillText(formatInstant(time, step), xOf(scene, time) + 4, RULER / 2);
  }
  const room = scene.height - RULER;
  if (rows.height > room) {
    ctx.fillRect(
      scene.width - 5,
      RULER + (room * scene.scroll) / rows.height,
      4,
      Math.max((room * room) / rows.height, 12),
    );
  }
}
