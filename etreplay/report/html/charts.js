// The charts of single ops and of memory, and when to draw all charts.

const CHART_HEIGHT = 300;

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
