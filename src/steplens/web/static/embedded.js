/** Answers the timeline's routes from an excerpt inside a report. `embedding.py` writes the data. */

import { CRITICAL, MATCHES } from "./paint.js";

const SLICE_BYTES = 16;
const MIN_LABEL_PIXELS = 24;
const MAX_ARROWS = 32;
const MAX_TOTALS = 2000;

/** @typedef {{row: number, start: number, end: number, count: number, busy: number, look: number, label: string, ownStart: number, ownEnd: number, isCritical: boolean, detail: number, place: number[]}} Slice */

/** Reverses `pack`. @param {string} text */
export function unpack(text) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = characters.charCodeAt(at);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).text();
}

/** @param {ArrayBuffer} buffer */
const toBase64 = (buffer) =>
  btoa(Array.from(new Uint8Array(buffer), (byte) => String.fromCharCode(byte)).join(""));

/** @param {number[]} steps */
function runningSums(steps) {
  let sum = 0;
  return steps.map((step) => {
    sum += step;
    return sum;
  });
}

/** How many of the sorted items come before one that `isAfter`. @template Item @param {Item[]} items @param {(item: Item) => boolean} isAfter */
function bisect(items, isAfter) {
  let low = 0;
  let high = items.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (isAfter(items[middle])) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** @param {Slice[]} lane @param {number} start @param {number} end */
function inRange(lane, start, end) {
  const first = bisect(lane, (slice) => slice.end > start || slice.start >= start);
  const after = bisect(lane, (slice) => slice.start >= end);
  return lane.slice(first, after);
}

/** One capture of the excerpt, with its columns made into slices. */
class Capture {
  /** @param {any} data @param {string[]} texts */
  constructor(data, texts) {
    this.data = data;
    this.texts = texts;
    /** Only the tracks with something to show, each with its number in the whole capture. @type {any[]} */
    this.tracks = data.tracks
      .map((/** @type {any} */ track, /** @type {number} */ number) => ({ ...track, number }))
      .filter((/** @type {any} */ track) => track.lanes.length || track.times?.length);
    /** @type {Slice[][][]} */
    this.lanes = this.tracks.map(({ lanes }, track) =>
      lanes.map((/** @type {any} */ lane, /** @type {number} */ depth) =>
        this.slicesOf(lane, [track, depth]),
      ),
    );
    const events = this.lanes.filter((_, track) => this.tracks[track].kind !== "steps").flat(2);
    this.events = new Map(events.map((slice) => [slice.row, slice]));
    const { source, target, owner } = data.arrows;
    const [sources, targets, owners] = [source, target, owner].map(runningSums);
    this.arrows = sources.map((from, at) => [from, targets[at], owners[at]]);
  }

  /** @param {any} lane @param {number[]} place @returns {Slice[]} */
  slicesOf(lane, place) {
    const { details } = this.data;
    let end = 0;
    return runningSums(lane.row_steps).map((row, at) => {
      const start = end + lane.gaps[at];
      end = start + lane.lengths[at];
      const detail = lane.details?.[at] ?? -1;
      return {
        row,
        start,
        end,
        count: lane.counts[at],
        busy: lane.lengths[at] - lane.idle[at],
        look: lane.looks?.[at] ?? details.look[detail],
        label: lane.labels?.[at] ?? this.texts[details.label[detail]],
        ownStart: start + (lane.insets?.[at] ?? 0),
        ownEnd: end + (lane.overhangs?.[at] ?? 0),
        isCritical: Boolean(lane.critical?.[at] ?? true),
        detail,
        place,
      };
    });
  }

  /** @param {string} field @param {number} detail @returns {string | null} */
  text(field, detail) {
    return this.texts[this.data.details[field][detail]] ?? null;
  }

  /** The events that a search by name finds. An exact match wins alone. @param {string} wanted */
  named(wanted) {
    const details = [...this.data.details.name.keys()];
    const lower = wanted.toLowerCase();
    const exact = details.filter((at) => this.text("name", at) === wanted);
    const has = (/** @type {string} */ field) =>
      details.filter((at) => this.text(field, at)?.toLowerCase().includes(lower));
    const found = new Set([exact, ...["name", "title", "op"].map(has)].find((each) => each.length));
    return [...this.events.values()].filter((slice) => found.has(slice.detail));
  }
}

/**
 * Merges the slices that start in one of `count` stretches of a view. A wide one stays apart.
 * @param {Slice[]} lane @param {number} start @param {number} end @param {number} count
 */
function buckets(lane, start, end, count) {
  const width = (end - start) / count;
  /** @type {Slice[][]} */
  const found = [];
  let last = NaN;
  for (const slice of inRange(lane, start, end)) {
    const bucket = Math.floor((slice.start - start) / width);
    if (bucket !== last || slice.end - slice.start > width) found.push([]);
    found[found.length - 1].push(slice);
    last = bucket;
  }
  return found;
}

/** @param {Slice[]} lane @param {any} view @param {Set<Slice>} hits */
function drawLane(lane, { start, end, width, critical }, hits) {
  const groups = buckets(lane, start, end, Math.max(width >> 1, 1));
  const packed = new DataView(new ArrayBuffer(groups.length * SLICE_BYTES));
  const toPixels = (/** @type {number} */ time) =>
    Math.min(Math.max(((time - start) * width) / (end - start), -1e6), 1e6);
  /** @type {Record<number, string>} */
  const labels = {};
  for (const [index, group] of groups.entries()) {
    const last = group[group.length - 1];
    const [x0, x1] = [group[0].start, last.end].map(toPixels);
    const count = group.reduce((sum, each) => sum + each.count, 0);
    const busy = group.reduce((sum, each) => sum + each.busy, 0);
    const isHit = group.some((each) => hits.has(each));
    const isCritical = critical && group.some((each) => each.isCritical);
    const at = index * SLICE_BYTES;
    packed.setFloat32(at, x0, true);
    packed.setFloat32(at + 4, x1, true);
    packed.setInt32(at + 8, last.row, true);
    packed.setUint16(at + 12, Math.min(count, 2 ** 16 - 1), true);
    packed.setUint8(at + 14, (255 * (busy + 1)) / (last.end - group[0].start + 1));
    packed.setUint8(at + 15, last.look | (isHit ? MATCHES : 0) | (isCritical ? CRITICAL : 0));
    if (count === 1 && Math.min(x1, width) - Math.max(x0, 0) >= MIN_LABEL_PIXELS)
      labels[index] = last.label;
  }
  return { slices: toBase64(packed.buffer), labels };
}

/** The highest level in each two pixels. @param {{times: number[], levels: number[]}} track @param {any} view @param {number} lastTime */
function drawCounter({ times, levels }, { start, end, width }, lastTime) {
  const count = Math.max(width >> 1, 1);
  const highest = Float32Array.from({ length: count }, (_, bucket) => {
    const [from, to] = [bucket, bucket + 1].map((at) => start + (at * (end - start)) / count);
    const [first, after] = [from, to].map((edge) => bisect(times, (time) => time >= edge));
    return after && from < lastTime
      ? Math.max(...levels.slice(Math.max(first - 1, 0), after))
      : NaN;
  });
  return { levels: toBase64(highest.buffer) };
}

class Excerpt {
  /** @param {any} data */
  constructor(data) {
    this.data = data;
    /** @type {Capture[]} */
    this.captures = data.parts.map((/** @type {any} */ part) => new Capture(part, data.texts));
    /** The last search, which every frame asks for. @type {{key: string, hits: {part: number, slice: Slice}[], slices: Set<Slice>}} */
    this.found = { key: "", hits: [], slices: new Set() };
  }

  /** @param {string} text @param {string} of A finding's evidence; a report has no other query. */
  find(text, of) {
    const key = of || text || "";
    if (key === this.found.key) return this.found;
    const [rank, capture, ids] = of ? String(JSON.parse(of).events).split(":") : [];
    const hits = this.captures.flatMap((each, part) => {
      const isHere = `${each.data.rank}:${each.data.capture}` === `${rank}:${capture}`;
      const evidence = isHere ? ids.split(",").flatMap((id) => each.events.get(+id) ?? []) : [];
      return (of || !text ? evidence : each.named(text)).map((slice) => ({ part, slice }));
    });
    if (!of) hits.sort((a, b) => a.slice.ownStart - b.slice.ownStart);
    this.found = { key, hits, slices: new Set(hits.map((hit) => hit.slice)) };
    return this.found;
  }

  layout() {
    const parts = this.captures.map(({ data: { tracks, details, arrows, ...part } }) => part);
    const held = [parts[0].start_ns, parts[0].end_ns];
    return { parts, held, warnings: this.data.warnings, has_path: this.data.path.length > 0 };
  }

  /** @param {any} request */
  tracks({ part }) {
    const { tracks, data } = this.captures[part];
    const described = tracks.map(({ name, kind, lanes, highest }) => ({
      name,
      kind,
      lanes: lanes.length,
      highest,
    }));
    return {
      tracks: described,
      remark: data.tracks_remark,
      start_ns: data.start_ns,
      end_ns: data.end_ns,
    };
  }

  /** @param {any} view */
  slices(view) {
    const hits = this.find(view.search, view.of).slices;
    const lanes = String(view.lanes)
      .split(",")
      .flatMap((range) => {
        const [part, track, first, last] = range.split(/[:-]/).map(Number);
        const capture = this.captures[part];
        return Array.from({ length: last - first + 1 }, (_, at) => ({
          lane: `${part}:${track}:${first + at}`,
          ...(capture.tracks[track].times
            ? drawCounter(capture.tracks[track], view, capture.data.end_ns)
            : drawLane(capture.lanes[track][first + at], view, hits)),
        }));
      });
    if (!view.critical) return { lanes };
    const path = this.data.path.map((/** @type {any[]} */ [part, number, ...rest]) => [
      part,
      this.captures[part].tracks.findIndex((track) => track.number === number),
      ...rest,
    ]);
    return { lanes, path, path_remark: this.data.path_remark };
  }

  /** @param {any} request */
  event({ part, event }) {
    const capture = this.captures[part];
    const slice = capture.events.get(event);
    if (!slice) throw new Error("That event is not in this report.");
    /** @param {number} row */
    const point = (row) => {
      const { label, ownStart, place } = /** @type {Slice} */ (capture.events.get(row));
      return { event: row, name: label, start_ns: ownStart, place };
    };
    const { step, stack, inner_stack } = capture.data.details;
    const frames = [];
    for (const nodes of [inner_stack, stack]) {
      for (let node = nodes[slice.detail]; node >= 0; node = this.data.stacks[node][0])
        frames.push(this.data.texts[this.data.stacks[node][1]]);
    }
    const arrows = capture.arrows.filter((arrow) => arrow.includes(event));
    const fields = ["name", "title", "kind", "phase", "op", "args"];
    return {
      ...point(event),
      ...Object.fromEntries(fields.map((field) => [field, capture.text(field, slice.detail)])),
      duration_ns: slice.ownEnd - slice.ownStart,
      step: step[slice.detail] < 0 ? null : step[slice.detail],
      stack: frames.reverse().join(";") || null,
      arrows: arrows.slice(0, MAX_ARROWS).map(([from, to]) => [point(from), point(to)]),
      hidden_arrows: Math.max(arrows.length - MAX_ARROWS, 0),
    };
  }

  /** @param {any} request */
  search({ text, of, hit = 0 }) {
    const { hits } = this.find(text, of);
    const count = hits.length;
    const reply = { count, total: count, title: of && `Evidence for: ${JSON.parse(of).finding}` };
    if (!count) return reply;
    const at = ((hit % count) + count) % count;
    return { ...reply, hit: at, part: hits[at].part, event: hits[at].slice.row };
  }

  /** Refuses a range in which it lacks events, since its totals would be too small. @param {any} request */
  totals({ start, end, parts }) {
    const captures = String(parts)
      .split(",")
      .map((part) => this.captures[Number(part)]);
    const first = Math.max(start, captures[0].data.start_ns);
    const last = Math.min(end, captures[0].data.end_ns);
    // A range that comes from a step's pixels may end a little beyond it.
    if (last - first < 0.999 * (end - start) - 2)
      throw new Error("The report has all events only within the step: mark a range inside it.");
    /** @type {Map<string, {name: string, kind: string, calls: number, total_ns: number}>} */
    const sums = new Map();
    let busy = 0;
    for (const capture of captures) {
      const { is_totalled, is_work } = capture.data.details;
      /** @type {number[][]} */
      const work = [];
      for (const slice of capture.events.values()) {
        const isMerged = slice.count > 1 && capture.tracks[slice.place[0]].kind !== "python";
        if (isMerged && slice.start < last && slice.end > first)
          throw new Error("Short events are merged here, so only steplens serve can total them.");
        if (!is_totalled[slice.detail] || slice.ownStart >= last || slice.ownEnd <= first) continue;
        const span = [Math.max(slice.ownStart, first), Math.min(slice.ownEnd, last)];
        if (is_work[slice.detail]) work.push(span);
        const [name, kind] = ["title", "kind"].map((field) => capture.text(field, slice.detail));
        if (!name || !kind) continue;
        const row = sums.get(`${kind} ${name}`) ?? { name, kind, calls: 0, total_ns: 0 };
        row.calls += 1;
        row.total_ns += span[1] - span[0];
        sums.set(`${kind} ${name}`, row);
      }
      busy += unionLength(work);
    }
    const rows = [...sums.values()].sort((a, b) => b.total_ns - a.total_ns).slice(0, MAX_TOTALS);
    return { rows, total: sums.size, busy_ns: busy, captures: captures.length };
  }
}

/** @param {number[][]} spans */
function unionLength(spans) {
  let length = 0;
  let reach = -Infinity;
  for (const [start, end] of spans.sort((a, b) => a[0] - b[0])) {
    length += Math.max(end - Math.max(start, reach), 0);
    reach = Math.max(reach, end);
  }
  return length;
}

/** @param {string} packed @returns {Promise<import("./dom.js").Source>} */
export async function embeddedSource(packed) {
  /** @type {any} */
  const excerpt = new Excerpt(JSON.parse(await unpack(packed)));
  return async (route, parameters = {}) => excerpt[route](parameters);
}
