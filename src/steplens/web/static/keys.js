import { byId, el } from "./dom.js";

/** A keyboard command. Its key binding and its line in the help follow from this. */
/** @typedef {{keys: string[], about: string, run: (key: string) => void}} Command */

/** @type {Record<string, Command[]>} */
const commands = {};

/** @param {string} group @param {Command[]} groupCommands */
export function registerKeys(group, groupCommands) {
  commands[group] = groupCommands;
}

export function showKeys() {
  const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("keys"));
  const lines = Object.values(commands)
    .flat()
    .flatMap(({ keys, about }) => [
      el("dt", {}, ...keys.flatMap((key) => [el("kbd", {}, key), " "])),
      el("dd", {}, about),
    ]);
  dialog.replaceChildren(el("h2", {}, "Keys"), el("dl", { class: "facts" }, ...lines));
  dialog.showModal();
}

addEventListener("keydown", (event) => {
  const target = /** @type {HTMLElement} */ (event.target);
  if (target.matches("input, textarea, select")) return event.key === "Escape" && target.blur();
  if (event.ctrlKey || event.metaKey || event.altKey || byId("keys").hasAttribute("open")) return;
  const key = event.key.length === 1 ? event.key.toUpperCase() : event.key.replace("Arrow", "");
  const command = Object.values(commands)
    .flat()
    .find((each) => each.keys.includes(key));
  if (command) {
    event.preventDefault();
    command.run(key);
  }
});
