"use strict";
// The ops, and what the charts and the table share. Text from the trace is only ever set as textContent.

const element = (id) => document.getElementById(id);
const data = JSON.parse(element("data").textContent);
const numbers = data.numbers;
const allRows = numbers.node.map((_, row) => row);
const textOf = (column, row) => data.strings[data.text[column][row]];
const severalRanks = numbers.rank.some((rank) => rank !== numbers.rank[0]);

function scaled(value, units, digits) {
  const [size, name] = units.find(([size]) => Math.abs(value) >= size) ?? units.at(-1);
  return `${Number((value / size).toPrecision(digits))} ${name}`;
}

const TIME_UNITS = [[1e6, "s"], [1e3, "ms"], [1, "µs"]];
const SIZE_UNITS = [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"], [1, "B"]];
const duration = (us, digits = 3) => (us === null ? "-" : scaled(us, TIME_UNITS, digits));
const byteSize = (bytes) => scaled(bytes, SIZE_UNITS, 4);

function describe(row) {
  const place = `${severalRanks ? `rank ${numbers.rank[row]}, ` : ""}node ${numbers.node[row]}`;
  const times = `replay ${duration(numbers.replay[row])}, original ${duration(numbers.original[row])}`;
  const texts = ["shapes", "module", "source", "scope"].map((column) => textOf(column, row));
  const lines = [`${textOf("name", row)} (${place})`, ...texts, times];
  return lines.filter(Boolean).join("\n");
}

// `find` takes a point on the canvas and returns the text to show there, if any.
function addTooltip(canvas, find) {
  const tooltip = element("tooltip");
  canvas.addEventListener("pointerleave", () => (tooltip.hidden = true));
  canvas.addEventListener("pointermove", (event) => {
    const text = find(event.offsetX, event.offsetY);
    tooltip.hidden = !text;
    if (!text) return;
    tooltip.textContent = text;
    tooltip.style.left = "0";
    tooltip.style.left = `${Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20)}px`;
    tooltip.style.top = `${Math.min(event.clientY + 14, innerHeight - tooltip.offsetHeight - 8)}px`;
  });
}
