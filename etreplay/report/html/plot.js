// What the charts draw with. They are canvases, because 100,000 SVG elements would stall the page.

const PHASES = ["data", "forward", "backward", "optimizer"];
const FONT = "12px system-ui, sans-serif";
let shownRank = data.ranks[0];

function palette() {
  const style = getComputedStyle(document.documentElement);
  const names = [...PHASES, "collective", "ink", "faint", "grid"];
  return Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`)]));
}

function colourOf(row, colours) {
  if (["collective", "wait"].includes(textOf("kind", row))) return colours.collective;
  return PHASES.includes(textOf("phase", row)) ? colours[textOf("phase", row)] : colours.faint;
}

// Sizes and clears a canvas, and returns its plotting area.
function openPlot(canvas, height, left) {
  canvas.style.height = `${height}px`;
  const width = canvas.clientWidth;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = FONT;
  context.textBaseline = "middle";
  return { context, colours: palette(), left, right: width - 24, top: 8, bottom: height - 24 };
}

function scale(from, to, start, end) {
  const place = (value) => start + ((value - from) / (to - from || 1)) * (end - start);
  place.invert = (position) => from + ((position - start) / (end - start)) * (to - from);
  return place;
}

function roundTicks(from, to, wanted) {
  const rough = (to - from || 1) / Math.max(wanted, 1);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, index) => (first + index) * step);
}

function label(plot, text, x, y, align, colour = plot.colours.faint) {
  plot.context.fillStyle = colour;
  plot.context.textAlign = align;
  plot.context.fillText(text, x, y);
}

function xTick(plot, x, text) {
  plot.context.fillStyle = plot.colours.grid;
  plot.context.fillRect(Math.round(x), plot.top, 1, plot.bottom - plot.top);
  label(plot, text, x, plot.bottom + 13, "center");
}

function yTick(plot, y, text) {
  plot.context.fillStyle = plot.colours.grid;
  plot.context.fillRect(plot.left, Math.round(y), plot.right - plot.left, 1);
  label(plot, text, plot.left - 8, y, "right");
}
