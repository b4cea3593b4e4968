/** @param {number} value @param {[string, number][]} units */
function formatInUnits(value, units) {
  const [unit, size] =
    units.find(([, each]) => Math.abs(value) >= 0.9995 * each) ?? units[units.length - 1];
  const amount = Math.abs(value / size);
  const digits = size === 1 || amount >= 99.95 ? 0 : amount >= 9.995 ? 1 : 2;
  return `${(value / size).toFixed(digits)} ${unit}`;
}

/** @param {number} ns */
export function formatTime(ns) {
  return formatInUnits(ns, [
    ["s", 1e9],
    ["ms", 1e6],
    ["µs", 1e3],
    ["ns", 1],
  ]);
}

/** @param {number} size */
export function formatBytes(size) {
  return formatInUnits(size, [
    ["GB", 1e9],
    ["MB", 1e6],
    ["kB", 1e3],
    ["B", 1],
  ]);
}

/** With as many digits as tell it from an instant `step` later. @param {number} ns @param {number} step */
export function formatInstant(ns, step) {
  const digits = Math.max(6 - Math.floor(Math.log10(step)), 0);
  return `${(ns / 1e6).toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })} ms`;
}
