/** Which captures and tracks are open, and where each lies from top to bottom. */

/** @typedef {{name: string, kind: string, lanes: number, highest: number | null}} Track */
/** @typedef {{rank: number, capture: number, start_ns: number, end_ns: number, ahead_ns: number, is_old?: boolean, lead?: number, remark?: string, tracks?: Track[]}} Part */
/** @typedef {{key: string, part: number, title: string, remark?: string, y: number, height: number, isOpen: boolean | null, track?: Track, lanes: number, isMinor?: boolean}} Row */

export const LANE = 18;
const HEADING = 24;
const COUNTER = 40;
const GAP = 5;
const MAX_INITIALLY_OPEN = 8;
const FOLDED_THREAD_LANES = 3;
/** Of each kind, the tracks that a capture starts with when another run must fit under it. */
const STACKED_TRACKS = { steps: 1, stream: 4, thread: 3 };

export class Rows {
  /**
   * @param {Part[]} parts @param {Set<number>} shown @param {Set<string>} toggled
   * @param {number} [alignedAt] If there are two runs, when a step of each starts.
   */
  constructor(parts, shown, toggled, alignedAt) {
    this.parts = parts;
    // Of many ranks, the notable ones come first, and only they start open.
    const lead = (/** @type {number} */ at) => parts[at].lead ?? parts.length;
    const leading = [...shown].filter((at) => lead(at) < parts.length);
    const isMany = shown.size > MAX_INITIALLY_OPEN && leading.length > 0;
    /** @type {number[]} */
    this.shown = isMany ? [...shown].sort((a, b) => lead(a) - lead(b)) : [...shown];
    this.startOpen = new Set(isMany ? leading : this.shown.slice(0, MAX_INITIALLY_OPEN));
    this.alignedAt = alignedAt;
    if (alignedAt !== undefined) {
      const pair = [false, true].flatMap((isOld) => {
        const own = this.shown.filter((at) => Boolean(parts[at].is_old) === isOld);
        return own.find((at) => parts[at].end_ns > alignedAt) ?? own.slice(0, 1);
      });
      const rest = this.shown.filter((at) => !pair.includes(at));
      this.shown = [...pair, ...rest.sort((a, b) => parts[a].rank - parts[b].rank)];
      this.startOpen = new Set(pair);
    }
    this.toggled = toggled;
    /** @type {Row[]} */
    this.list = [];
    this.height = 0;
  }

  /** @param {number} part */
  isPartOpen(part) {
    return this.startOpen.has(part) !== this.toggled.has(String(part));
  }

  /** @param {string} key */
  toggle(key) {
    if (!this.toggled.delete(key)) this.toggled.add(key);
  }

  /** @param {string} key */
  find(key) {
    return this.list.find((row) => row.key === key);
  }

  /** Opens whatever hides a lane. @param {number} part @param {number[]} place */
  unfold(part, [track, lane]) {
    if (!this.find(`${part}:${track}`)) this.toggled.add(`${part}:more`);
    this.arrange();
    const row = this.find(`${part}:${track}`);
    if (row && lane >= row.lanes) this.toggle(row.key);
    this.arrange();
  }

  arrange() {
    this.list = [];
    this.height = 0;
    const hasCaptures = this.parts.some((part) => part.capture);
    for (const at of this.shown) {
      const { rank, capture, remark, is_old } = this.parts[at];
      const run = this.alignedAt === undefined ? "" : is_old ? "Older run · " : "This run · ";
      const name = rank < 0 ? `Helper ${-rank}` : `Rank ${rank}`;
      const title = `${run}${name}${hasCaptures ? `, capture ${capture}` : ""}`;
      const isOpen = this.isPartOpen(at);
      this.add({
        key: String(at),
        part: at,
        title,
        remark,
        y: 0,
        height: HEADING,
        isOpen,
        lanes: 0,
      });
      if (isOpen) this.addTracks(at);
    }
  }

  /** @param {number} part */
  addTracks(part) {
    /** @type {Record<string, number>} */
    const room = { ...STACKED_TRACKS };
    /** @type {[number, Track][]} */
    const others = [];
    for (const [number, track] of (this.parts[part].tracks ?? []).entries()) {
      if (this.alignedAt === undefined || room[track.kind]-- > 0)
        this.addTrack(`${part}:${number}`, part, track);
      else others.push([number, track]);
    }
    if (!others.length) return;
    const key = `${part}:more`;
    const isOpen = this.toggled.has(key);
    const title = `${others.length} more ${others.length > 1 ? "tracks" : "track"}`;
    this.add({ key, part, title, y: 0, height: HEADING, isOpen, lanes: 0, isMinor: true });
    for (const [number, track] of isOpen ? others : [])
      this.addTrack(`${part}:${number}`, part, track);
  }

  /** @param {string} key @param {number} part @param {Track} track */
  addTrack(key, part, track) {
    // With many ranks the devices are what to compare, so their hosts start folded.
    const isThread = track.kind === "thread";
    const startsOpen = isThread
      ? this.shown.length <= 2 && this.alignedAt === undefined
      : !["python", "marks"].includes(track.kind);
    const folded = Math.min(isThread ? FOLDED_THREAD_LANES : 1, track.lanes || 1);
    const isOpen = track.lanes > folded ? startsOpen !== this.toggled.has(key) : null;
    const lanes = isOpen ? track.lanes : folded;
    const height = (track.lanes ? lanes * LANE : COUNTER) + GAP;
    this.add({ key, part, title: track.name, y: 0, height, isOpen, track, lanes });
  }

  /** @param {Row} row */
  add(row) {
    this.list.push({ ...row, y: this.height });
    this.height += row.height;
  }

  /** @param {number} y */
  at(y) {
    return this.list.find((row) => y >= row.y && y < row.y + row.height);
  }

  /** The top of a lane, or of the track that it is folded into. @param {number} part @param {number[]} place */
  yOf(part, [track, lane]) {
    const row = this.find(`${part}:${track}`);
    return row && row.y + Math.min(lane, row.lanes - 1) * LANE;
  }

  /** The lanes between two heights, as the server's `lanes` parameter. @param {number} top @param {number} bottom */
  lanesBetween(top, bottom) {
    return this.list
      .filter((row) => row.track && row.y + row.height > top && row.y < bottom)
      .map((row) => {
        const [first, last] = [top, bottom].map((y) =>
          Math.min(Math.max(Math.floor((y - row.y) / LANE), 0), row.lanes - 1),
        );
        return `${row.key}:${first}-${last}`;
      })
      .join(",");
  }
}
