import { formatTime } from "./format.js";
import { GUTTER, isOutOfView, RULER, slicesOf, timeAt } from "./paint.js";
import { LANE } from "./rows.js";

/** @typedef {{toggle: (key: string) => void, select: (part: number, event: number) => void, mark: (range: number[]) => void, clear: () => void, visit: (part: number) => void}} Actions */

const DRAG_PIXELS = 4;
const REACH_PIXELS = 3;

/**
 * Handles hovering, clicks, drags and the wheel on the timeline.
 * @param {import("./viewport.js").Viewport} view @param {HTMLElement} tip @param {Actions} actions
 */
export function attachPointer(view, tip, actions) {
  const { canvas, scene } = view;
  /** @type {{x: number, y: number, from: number, marks: boolean, moved: boolean} | null} */
  let drag = null;

  /** @param {MouseEvent} event */
  function under({ offsetX: x, offsetY }) {
    const y = offsetY - RULER + scene.scroll;
    const row = offsetY > RULER ? scene.rows.at(y) : undefined;
    if (!row?.track || x < GUTTER) return { row };
    const near = [...slicesOf(scene, `${row.key}:${Math.floor((y - row.y) / LANE)}`)];
    const within = (/** @type {number} */ reach) =>
      near.find((each) => x >= each.x0 - reach && x <= each.x1 + reach);
    return { row, slice: within(0) ?? within(REACH_PIXELS) };
  }

  /** @param {PointerEvent} event */
  function hover(event) {
    const { row, slice } = under(event);
    const isTitle = row?.track && event.offsetX < GUTTER;
    tip.hidden = !slice && !isTitle;
    canvas.style.cursor =
      slice || (row && row.isOpen !== null && (isTitle || !row.track)) ? "pointer" : "default";
    if (slice) {
      const name = slice.count > 1 ? `${slice.count} slices` : (slice.label ?? "Click for details");
      tip.textContent = `${name} · ${formatTime(timeAt(scene, slice.x1) - timeAt(scene, slice.x0))}`;
    } else tip.textContent = row?.title ?? "";
    tip.style.left = `${Math.min(event.offsetX + 12, scene.width - tip.offsetWidth - 8)}px`;
    tip.style.top = `${event.offsetY + 16}px`;
  }

  /** @param {PointerEvent} event */
  function click(event) {
    const { row, slice } = under(event);
    if (row && slice && row.track?.kind === "steps")
      actions.mark([timeAt(scene, slice.x0), timeAt(scene, slice.x1)]);
    else if (row && event.offsetX > GUTTER && isOutOfView(scene, row)) actions.visit(row.part);
    else if (row && slice) actions.select(row.part, slice.event);
    else if (row && row.isOpen !== null && (event.offsetX < GUTTER || !row.track))
      actions.toggle(row.key);
    else actions.clear();
  }

  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    const marks = event.shiftKey || event.offsetY < RULER;
    drag = {
      x: event.offsetX,
      y: event.offsetY,
      from: timeAt(scene, event.offsetX),
      marks,
      moved: false,
    };
  };
  canvas.onpointermove = (event) => {
    if (!drag) return hover(event);
    const right = drag.x - event.offsetX;
    const down = drag.y - event.offsetY;
    if (!drag.moved && Math.hypot(right, down) < DRAG_PIXELS) return;
    drag = { ...drag, x: event.offsetX, y: event.offsetY, moved: true };
    tip.hidden = true;
    if (!drag.marks) return view.pan(right, down);
    scene.range = [drag.from, timeAt(scene, event.offsetX)].sort((a, b) => a - b);
    view.draw();
  };
  canvas.onpointerup = (event) => {
    if (drag && !drag.moved) click(event);
    else if (drag?.marks && scene.range) actions.mark(scene.range);
    drag = null;
  };
  canvas.onpointerleave = () => {
    tip.hidden = true;
  };
  canvas.addEventListener(
    "wheel",
    (event) => {
      event.preventDefault();
      if (event.ctrlKey || event.metaKey)
        view.zoom(Math.exp(event.deltaY / 300), timeAt(scene, event.offsetX));
      else view.pan(event.deltaX, event.deltaY);
    },
    { passive: false },
  );
}
