// The three charts. They are canvases, because 100,000 SVG elements would stall the page.

const PHASES = ["data", "forward", "backward", "optimizer"];
const CHART_HEIGHT = 300;
const LANE_HEIGHT = 32;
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

function timelineChart() {
  const canvas = element("timeline");
  const laneName = (lane) => `${lane.side}, ${lane.lane}`;
  let zoom = null, dragStart = null, snapshot, plot, x;

  function drawLane(lane, top, chosen) {
    const { context } = plot;
    label(plot, laneName(lane), plot.left - 10, top + LANE_HEIGHT / 2, "right", plot.colours.ink);
    for (const [row, start, end] of lane.bars) {
      const left = Math.max(x(start), plot.left), width = Math.min(x(end), plot.right) - left;
      if (width < 0) continue;
      context.globalAlpha = chosen && !chosen.has(row) ? 0.15 : 1;
      context.fillStyle = colourOf(row, plot.colours);
      context.fillRect(left, top + 4, width > 4 ? width - 1 : Math.max(width, 0.1), LANE_HEIGHT - 8);
      const name = width > 40 && textOf("name", row).replace("aten::", "");
      if (name && context.measureText(name).width < width - 8) {
        label(plot, name, left + width / 2, top + LANE_HEIGHT / 2, "center", "#fff");
      }
    }
    context.globalAlpha = 1;
  }

  function labelWidth(lanes) {
    const context = Object.assign(canvas.getContext("2d"), { font: FONT });
    return Math.max(0, ...lanes.map((lane) => context.measureText(laneName(lane)).width)) + 14;
  }

  function draw() {
    const { lanes, critical } = shownRank;
    element("timeline-section").hidden = !data.ranks.some((rank) => rank.lanes.length);
    element("critical-choice").hidden = !critical.length;
    plot = openPlot(canvas, lanes.length * LANE_HEIGHT + 34, labelWidth(lanes));
    const end = lanes.reduce((last, lane) => lane.bars.reduce((a, bar) => Math.max(a, bar[2]), last), 0);
    const [from, to] = zoom ?? [0, end];
    x = scale(from, to, plot.left, plot.right);
    for (const tick of roundTicks(from, to, (plot.right - plot.left) / 90)) xTick(plot, x(tick), duration(tick, 7));
    const chosen = element("critical").checked ? new Set(critical) : null;
    lanes.forEach((lane, index) => drawLane(lane, plot.top + index * LANE_HEIGHT, chosen));
  }

  const inside = (event) => Math.min(Math.max(event.offsetX, plot.left), plot.right);
  canvas.addEventListener("pointerdown", (event) => {
    dragStart = inside(event);
    // A large timeline is too slow to redraw at each move, so the selection is drawn over a copy.
    snapshot = new OffscreenCanvas(canvas.width, canvas.height);
    snapshot.getContext("2d").drawImage(canvas, 0, 0);
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (dragStart === null) return;
    const whole = [0, 0, canvas.width / devicePixelRatio, canvas.height / devicePixelRatio];
    plot.context.clearRect(...whole);
    plot.context.drawImage(snapshot, ...whole);
    plot.context.fillStyle = "#8884";
    plot.context.fillRect(dragStart, plot.top, inside(event) - dragStart, plot.bottom - plot.top);
  });
  canvas.addEventListener("pointercancel", () => (dragStart = null));
  canvas.addEventListener("pointerup", (event) => {
    if (dragStart !== null && Math.abs(inside(event) - dragStart) > 4) {
      const [from, to] = [dragStart, inside(event)].map(x.invert).sort((a, b) => a - b);
      zoom = [from, Math.max(to, from + 1)];
    }
    dragStart = null;
    draw();
  });
  canvas.addEventListener("dblclick", () => {
    zoom = null;
    draw();
  });
  addTooltip(canvas, (left, top) => {
    const bars = shownRank.lanes[Math.floor((top - plot.top) / LANE_HEIGHT)]?.bars ?? [];
    const within = (slack) => bars.find(([, start, end]) => x(start) - slack <= left && left <= x(end) + slack);
    const bar = left >= plot.left && (within(0) ?? within(1));
    return bar && describe(bar[0]);
  });
  return draw;
}

function scatterChart() {
  const canvas = element("scatter");
  const rows = allRows.filter((row) => numbers.replay[row] > 0 && numbers.original[row] > 0);
  const points = rows.map((row) => [Math.log10(numbers.original[row]), Math.log10(numbers.replay[row])]);
  const low = Math.floor(points.reduce((least, point) => Math.min(least, ...point), Infinity));
  const high = points.reduce((most, point) => Math.max(most, ...point), low + 1) + 0.2;
  let x, y;
  element("scatter-section").hidden = !rows.length;

  function draw() {
    if (!rows.length) return;
    const plot = openPlot(canvas, CHART_HEIGHT, 60), { context } = plot;
    x = scale(low, high, plot.left, plot.right);
    y = scale(low, high, plot.bottom, plot.top);
    for (let power = low; power <= high; power++) {
      xTick(plot, x(power), duration(10 ** power));
      yTick(plot, y(power), duration(10 ** power));
    }
    context.strokeStyle = plot.colours.faint;
    context.stroke(new Path2D(`M${x(low)} ${y(low)}L${x(high)} ${y(high)}`));
    const radius = rows.length > 5000 ? 1.5 : 2.5, drawn = new Set();
    context.globalAlpha = 0.6;
    points.forEach(([original, replay], index) => {
      const pixel = Math.round(x(original)) * 4096 + Math.round(y(replay));
      if (drawn.has(pixel)) return;
      drawn.add(pixel);
      context.fillStyle = colourOf(rows[index], plot.colours);
      context.beginPath();
      context.arc(x(original), y(replay), radius, 0, 2 * Math.PI);
      context.fill();
    });
    context.globalAlpha = 1;
    label(plot, "↑ replay", plot.left + 8, plot.top + 10, "left", plot.colours.ink);
    label(plot, "original →", plot.right - 4, plot.bottom - 12, "right", plot.colours.ink);
  }

  function nearest(left, top) {
    let best = null, bestDistance = 10;
    points.forEach(([original, replay], index) => {
      const distance = Math.hypot(x(original) - left, y(replay) - top);
      if (distance < bestDistance) [best, bestDistance] = [rows[index], distance];
    });
    return best;
  }

  addTooltip(canvas, (left, top) => {
    const row = nearest(left, top);
    return row !== null && describe(row);
  });
  canvas.addEventListener("click", (event) => {
    const row = nearest(event.offsetX, event.offsetY);
    if (row !== null) revealOp(row);
  });
  return draw;
}

function memoryChart() {
  const canvas = element("memory");
  let rows = [], x;
  element("memory-section").hidden = numbers.live.every((bytes) => bytes === null);

  function draw() {
    rows = allRows.filter((row) => numbers.rank[row] === shownRank.rank && numbers.live[row] !== null);
    const plot = openPlot(canvas, CHART_HEIGHT, 72);
    if (!rows.length) return;
    const peak = rows.reduce((best, row) => (numbers.live[row] > numbers.live[best] ? row : best));
    const most = numbers.live[peak] * 1.08 || 1;
    const [unit] = SIZE_UNITS.find(([size]) => most >= size);
    const y = scale(0, most, plot.bottom, plot.top);
    x = scale(0, rows.length, plot.left, plot.right);
    for (const tick of roundTicks(0, most / unit, 6)) yTick(plot, y(tick * unit), byteSize(tick * unit));
    for (const tick of roundTicks(0, rows.length, 6).filter(Number.isInteger)) {
      xTick(plot, x(tick), tick ? tick.toLocaleString("en") : "op 0");
    }
    rows.forEach((row, index) => {
      const left = Math.floor(x(index)), top = y(numbers.live[row]);
      plot.context.fillStyle = colourOf(row, plot.colours);
      plot.context.fillRect(left, top, Math.max(Math.floor(x(index + 1)) - left, 1), plot.bottom - top);
    });
    element("memory-note").textContent =
      `Alive after each op. The most is ${byteSize(numbers.live[peak])}, after ${textOf("name", peak)} ` +
      `(${severalRanks ? `rank ${shownRank.rank}, ` : ""}node ${numbers.node[peak]}).`;
  }

  addTooltip(canvas, (left) => {
    const row = rows.length ? rows[Math.floor(x.invert(left))] : undefined;
    return row !== undefined && `${byteSize(numbers.live[row])} after\n${describe(row)}`;
  });
  return draw;
}

const charts = [timelineChart(), scatterChart(), memoryChart()];
const drawCharts = () => charts.forEach((draw) => draw());

element("rank-choice").hidden = data.ranks.length < 2;
element("rank").append(...data.ranks.map(({ rank }) => new Option(rank)));
element("rank").addEventListener("change", (event) => {
  shownRank = data.ranks[event.target.selectedIndex];
  drawCharts();
});
element("critical").addEventListener("change", drawCharts);
addEventListener("resize", drawCharts);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
// Drawn once the table below has its rows, since a scroll bar changes the width.
addEventListener("DOMContentLoaded", drawCharts);
