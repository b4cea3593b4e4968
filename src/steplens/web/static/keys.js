import { el } from "./dom.js";

/** A keyboard command. Its key binding and its line in the help follow from this. */
/** @typedef {{keys: string[], about: string, run: (key: string) => void}} Command */

/** @type {Set<Command[]>} */
const activeCommands = new Set();

/** Lists all keys, in a dialog under `parent`. @param {Element} parent */
export function showKeys(parent) {
  const distinct = new Map([...activeCommands].flat().map((each) => [each.about, each.keys]));
  const lines = [...distinct].flatMap(([about, keys]) => [
    el("dt", {}, ...keys.flatMap((key) => [el("kbd", {}, key), " "])),
    el("dd", {}, about),
  ]);
  const dialog = el(
    "dialog",
    { closedby: "any", onclose: () => dialog.remove() },
    el("h2", {}, "Keys"),
    el("dl", { class: "facts" }, ...lines),
  );
  parent.appendChild(dialog).showModal();
}

/**
 * Runs the commands whose keys are pressed within `scope`, until the returned function is called.
 * @param {EventTarget} scope @param {Command[]} commands
 * @param {boolean} [isFirst] Whether these win over others with the same keys.
 */
export function listenForKeys(scope, commands, isFirst = false) {
  /** @param {any} event */
  function onKey(event) {
    /** @type {HTMLElement} */
    const target = event.composedPath()[0];
    if (target.matches("input, textarea, select")) return event.key === "Escape" && target.blur();
    if (event.ctrlKey || event.metaKey || event.altKey || target.closest("dialog")) return;
    const key = event.key.length === 1 ? event.key.toUpperCase() : event.key.replace("Arrow", "");
    const command = commands.find((each) => each.keys.includes(key));
    if (command && !event.defaultPrevented) {
      event.preventDefault();
      // A notebook has its own use for most letters.
      event.stopPropagation();
      command.run(key);
    }
  }
  scope.addEventListener("keydown", onKey, isFirst);
  activeCommands.add(commands);
  return () => {
    scope.removeEventListener("keydown", onKey, isFirst);
    activeCommands.delete(commands);
  };
}
