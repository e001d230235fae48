// Dots on logarithmic axes, or columns on linear ones. A mark is a position among the points, which are in order.

const POINTS_HEIGHT = 320;

class PointsChart extends Chart {
  constructor(section, chart) {
    super(section, chart, [...new Set(chart.points.group)], "Left and right choose a point, and up and down go by its height.");
    const { a, b } = chart.points;
    this.byHeight = [...b.keys()].sort((x, y) => b[x] - b[y]);
    const least = b[this.byHeight[0]], most = b[this.byHeight.at(-1)];
    const stride = a[1] ?? 1, roof = Math.max(most, ...chart.lines.filter((line) => !line.power).map((line) => line.factor));
    this.ranges = chart.is_filled ? [[0, a.at(-1) + stride], [0, most * 1.08]] : [[a[0] / 1.6, a.at(-1) * 1.6], [least / 1.6, roof * 2]];
  }

  draw() {
    this.open(POINTS_HEIGHT);
    const { chart, context, colours } = this, { a, b, group, weight } = chart.points;
    const [left, right, top, bottom] = [88, this.width - 24, 20, POINTS_HEIGHT - 38];
    const ticks = chart.is_filled ? roundTicks : logTicks;
    const x = (this.x = scale(...this.ranges[0], left, right, !chart.is_filled));
    const y = (this.y = scale(...this.ranges[1], bottom, top, !chart.is_filled));
    for (const tick of ticks(...this.ranges[0], (right - left) / 90, chart.x.unit)) {
      this.fill(colours.grid, Math.round(x(tick)), top, 1, bottom - top);
      this.label(amount(tick, chart.x.unit), x(tick), bottom + 12, "center");
    }
    for (const tick of ticks(...this.ranges[1], 7, chart.y.unit)) {
      this.fill(colours.grid, left, Math.round(y(tick)), right - left, 1);
      this.label(amount(tick, chart.y.unit), left - 8, y(tick), "right");
    }
    this.label(chart.x.title, (left + right) / 2, bottom + 29, "center", colours.ink);
    this.label(chart.y.title, 0, 7, "left", colours.ink);
    for (const line of chart.lines) this.drawLine(line);
    for (const index of [...a.keys()].sort((one, other) => weight[other] - weight[one])) {
      const [across, up] = [x(a[index]), y(b[index])], colour = this.colourOf(group[index]);
      if (chart.is_filled) {
        const next = index + 1 < a.length ? x(a[index + 1]) : right;
        this.fill(colour, Math.floor(across), up, Math.max(Math.floor(next) - Math.floor(across), 1), bottom - up);
      } else {
        this.circle(index, 0, { fillStyle: colour, strokeStyle: colours.faint, lineWidth: 0.7, globalAlpha: 0.85 }).fill();
        context.stroke();
      }
    }
    if (this.chosen !== null) this.circle(this.chosen, 2, { strokeStyle: colours.ink, lineWidth: 2, globalAlpha: 1 }).stroke();
  }

  circle(index, margin, style) {
    const { a, b, weight } = this.chart.points, context = Object.assign(this.context, style);
    context.beginPath();
    context.arc(this.x(a[index]), this.y(b[index]), 3 + 9 * Math.sqrt(weight[index]) + margin, 0, 2 * Math.PI);
    return context;
  }

  // As far as it lies inside the plot, and below any other line, so that two make a roof.
  drawLine(line) {
    const { factor, power, text } = line, [[first, last], [least, most]] = this.ranges;
    const other = this.chart.lines.find((each) => each !== line);
    const from = Math.max(first, power ? least / factor : other ? factor / other.factor : 0);
    const to = Math.min(last, power ? (other?.factor ?? most) / factor : Infinity);
    if (from >= to) return;
    const [start, end] = [from, to].map((value) => [this.x(value), this.y(factor * value ** power)]);
    Object.assign(this.context, { strokeStyle: this.colours.faint, lineWidth: 1.5 }).stroke(new Path2D(`M${start}L${end}`));
    if (power) this.label(text, Math.max((start[0] + end[0]) / 2 - 8, 160), (start[1] + end[1]) / 2 - 12, "right", this.colours.ink);
    else this.label(text, end[0], end[1] - 18, "right", this.colours.ink);
  }

  markAt(left, top) {
    const { a, b } = this.chart.points;
    let best = null, nearest = 14;
    a.forEach((value, index) => {
      const distance = Math.hypot(this.x(value) - left, this.chart.is_filled ? 0 : this.y(b[index]) - top);
      if (distance < nearest) [best, nearest] = [index, distance];
    });
    return best;
  }

  factsOf(index) {
    const { points, x, y } = this.chart, group = this.hues.size > 1 ? texts[points.group[index]] : "";
    const place = [[x.title, amount(points.a[index], x.unit)], [y.title, amount(points.b[index], y.unit)]];
    return [["What", texts[points.name[index]]], ["In", group], ...place, ...this.detailsOf(points, index)];
  }

  // The one that matters most: the longest, or the peak.
  first() {
    const { weight } = this.chart.points;
    return this.byHeight.reduce((best, index) => (weight[index] >= weight[best] ? index : best));
  }

  moved(index, key) {
    const upwards = { ArrowUp: "ArrowRight", ArrowDown: "ArrowLeft" }[key], count = this.byHeight.length;
    return upwards ? this.byHeight[stepped(this.byHeight.indexOf(index), count, upwards)] : stepped(index, count, key);
  }
}
