// Bars in rows along one axis: the timeline, the parts of steps, and intervals. A mark is [lane, index].

const LANE_HEIGHT = 22, INTERVAL_HEIGHT = 34, HEADING_GAP = 8, ALL_THIN_HEIGHT = 384, LEAST_NAMED_WIDTH = 24;

class LanesChart extends Chart {
  constructor(section, chart) {
    const groups = new Set();
    for (const lane of chart.lanes) lane.bars.group.forEach((group) => groups.add(group));
    const zooming = " Enter zooms to it, as dragging or Ctrl and the wheel do. + and - zoom, and 0 shows all.";
    super(section, chart, [...groups], `Arrow keys choose a bar.${chart.is_timeline ? zooming : ""}`);
    const views = [...new Set(chart.lanes.flatMap((lane) => lane.views))];
    this.state = remembered(section, { view: views[0], zoom: null, words: "", onlyCritical: false });
    this.found = this.state.words ? matching(this.state.words) : [];
    if (chart.is_timeline) this.addControls(views);
  }

  addControls(views) {
    const { state, canvas } = this, controls = [];
    const changed = (name, value) => ((state[name] = value), this.choose(null));
    if (views.length > 1) {
      const options = views.map((view) => new Option(view, view, false, view === state.view));
      const onchange = (event) => changed("view", event.target.value);
      controls.push(make("select", { ariaLabel: "Ranks to show", autocomplete: "off", onchange }, ...options));
    }
    const find = { type: "search", placeholder: "Find", ariaLabel: "Find in the timeline", autocomplete: "off" };
    const oninput = ({ target }) => ((this.found = matching(target.value)), changed("words", target.value));
    controls.push(make("input", { ...find, value: state.words, oninput }));
    if (this.chart.lanes.some((lane) => lane.critical.length)) {
      const onchange = (event) => changed("onlyCritical", event.target.checked);
      const box = make("input", { type: "checkbox", autocomplete: "off", checked: state.onlyCritical, onchange });
      controls.push(make("label", {}, box, " Critical path only"));
      this.addLegend("critical path", "critical", "underline");
    }
    this.showAll = make("button", { onclick: () => this.zoomTo(null) }, "Show all");
    this.bar.append(...controls, this.showAll);
    this.bar.after(this.legend);

    canvas.addEventListener("pointerdown", (event) => {
      this.drag = [this.inside(event), this.inside(event)];
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => this.drag && ((this.drag[1] = this.inside(event)), this.draw()));
    canvas.addEventListener("pointercancel", () => (this.drag = null));
    canvas.addEventListener("dblclick", (event) => this.zoomToMark(this.markAt(event.offsetX, event.offsetY)));
    canvas.addEventListener("wheel", (event) => {
      const [from, to] = this.range, shift = (event.deltaX / (this.right - this.left)) * (to - from);
      if (event.ctrlKey) this.zoomBy(2 ** (event.deltaY / 150), this.x.invert(this.inside(event)));
      else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.zoomTo([from + shift, to + shift]);
      else return;
      event.preventDefault();
    });
  }

  inside(event) {
    return Math.min(Math.max(event.offsetX, this.left), this.right);
  }

  layOut() {
    this.lanes = this.chart.lanes.filter(({ views }) => !views.length || views.includes(this.state.view));
    const thin = ALL_THIN_HEIGHT / this.lanes.filter((lane) => lane.style === "thin").length;
    let top = 2, low = 0, high = 0;
    for (const lane of this.lanes) {
      lane.top = top += lane.style === "heading" && top > 2 ? HEADING_GAP : 0;
      lane.height = lane.estimate !== null ? INTERVAL_HEIGHT : lane.style === "thin" ? Math.min(thin, LANE_HEIGHT) : LANE_HEIGHT;
      top += lane.height;
      lane.extent ??= [lane.bars.a.reduce((x, y) => Math.min(x, y), 0), lane.bars.b.reduce((x, y) => Math.max(x, y), 0)];
      [low, high] = [Math.min(low, lane.extent[0]), Math.max(high, lane.extent[1])];
    }
    [low, high] = [Math.min(low, ...this.chart.rules), Math.max(high, ...this.chart.rules)];
    const margin = this.lanes[0].estimate === null ? 0 : 0.08 * (high - low);
    this.whole = [low && low - margin, high + margin];
    this.range = this.state.zoom ?? this.whole;
    this.open((this.bottom = top + 2) + 18);
    this.context.font = `bold ${FONT}`;
    const widest = this.lanes.reduce((most, lane) => Math.max(most, this.context.measureText(lane.title).width), 0);
    [this.left, this.right] = [Math.min(widest + 12, this.width * 0.35), this.width - 22];
    this.x = scale(...this.range, this.left, this.right);
  }

  draw() {
    this.layOut();
    const { x, colours, context, chart } = this;
    if (this.showAll) this.showAll.disabled = !this.state.zoom;
    context.font = FONT;
    for (const tick of roundTicks(...this.range, (this.right - this.left) / 90, chart.unit)) {
      this.fill(tick ? colours.grid : colours.faint, Math.round(x(tick)), 0, 1, this.bottom);
      this.label(amount(tick, chart.unit, 9), x(tick), this.bottom + 10, "center");
    }
    for (const rule of chart.rules) for (let y = 0; y < this.bottom; y += 7) this.fill(colours.faint, Math.round(x(rule)), y, 1, 3);
    let free = -Infinity; // From where on there is room for a title.
    const marked = this.lanes.find((lane) => lane.style === "marked");
    for (const lane of this.lanes) {
      const middle = lane.top + lane.height / 2, isBold = lane.style === "heading" || lane === marked;
      const isCrowded = middle < free || (marked && Math.abs(middle - marked.top - LANE_HEIGHT / 2) < 18);
      if (lane.style !== "thin" || !isCrowded) {
        context.font = isBold ? `bold ${FONT}` : FONT;
        const colour = lane === marked ? colours.critical : isBold ? colours.ink : colours.faint;
        this.label(this.fitted(lane.title, this.left - 8), this.left - 8, Math.max(middle, 7), "right", colour);
        [context.font, free] = [FONT, middle + 18];
      }
      if (lane.estimate === null) this.drawBars(lane);
      else this.drawInterval(lane);
    }
    if (marked) this.outline(colours.critical, marked, ...this.range);
    if (this.chosen) this.outline(colours.ink, this.chosen[0], ...this.ends(this.chosen));
    if (this.drag) this.fill("#8884", this.drag[0], 0, this.drag[1] - this.drag[0], this.bottom);
  }

  drawBars(lane) {
    const { x, context, colours } = this, { a, b, group, name } = lane.bars;
    const isBand = lane.style === "band" || lane.style === "heading", gap = lane.height > 6 ? 1 : 0;
    const height = lane.height - 2 * gap - (this.chart.is_timeline && !isBand ? 3 : 0);
    let pixel = -1, covered = 0; // Bars under a pixel wide are drawn together.
    for (let index = 0; index < a.length; index++) {
      if (b[index] < this.range[0] || a[index] > this.range[1]) continue;
      let left = Math.max(x(a[index]), this.left), width = Math.min(x(b[index]), this.right) - left;
      const isDimmed = !isBand && !this.isWanted(lane, index), isSought = !isDimmed && this.found.length;
      if (width < 1 && !isSought) {
        if (Math.floor(left) !== pixel) [pixel, covered] = [Math.floor(left), 0];
        const before = covered;
        covered += width;
        if (before && Math.floor(4 * before) === Math.floor(4 * covered)) continue;
        [left, width] = [pixel, Math.max(Math.min(covered, 1), 0.3)];
      }
      context.globalAlpha = isBand ? 0.35 : isDimmed ? 0.12 : 1;
      this.fill(this.colourOf(group[index]), left, lane.top + gap, width > 4 ? width - 1 : Math.max(width, isSought ? 1 : 0), height);
      context.globalAlpha = 1;
      if (width < LEAST_NAMED_WIDTH || lane.height < 14 || isDimmed) continue;
      const text = texts[name[index]].replace(isBand ? /^.*\.(?!\d+$)/ : /^(void )?(\w+::|\(anonymous namespace\)::)*_?/, "");
      this.label(this.fitted(text, width - 4), left + width / 2, lane.top + gap + height / 2, "center", isBand ? colours.ink : BAR_INK);
    }
    for (const [start, end] of lane.critical) {
      const left = Math.max(x(start), this.left), width = Math.min(x(end), this.right) - left;
      if (width > 0) this.fill(colours.critical, left, lane.top + lane.height - 4, width, 3);
    }
  }

  drawInterval(lane) {
    const { x } = this, [start, end] = this.ends([lane, 0]), y = lane.top + 24, colour = this.colourOf(lane.bars.group[0]);
    this.fill(colour, x(start), y - 2, x(end) - x(start), 4);
    for (const edge of [start, end]) this.fill(colour, x(edge) - 1, y - 6, 2, 12);
    this.fill(this.colours.ink, x(lane.estimate) - 1, y - 6, 2, 12);
    this.label(texts[lane.bars.name[0]], Math.min(x(lane.estimate), this.right - 32), y - 14, "center", this.colours.ink);
  }

  outline(colour, lane, start, end) {
    const left = Math.max(this.x(start), this.left), width = Math.min(this.x(end), this.right) - left;
    if (width < 0) return;
    Object.assign(this.context, { strokeStyle: colour, lineWidth: 2 }).strokeRect(left, lane.top, Math.max(width, 1), lane.height);
  }

  ends([lane, index]) {
    return [lane.bars.a[index], lane.bars.b[index]];
  }

  isCritical(lane, index) {
    if (!lane.isCritical) {
      let at = 0; // Both lists are in order.
      lane.isCritical = lane.bars.a.map((start, each) => {
        while (at < lane.critical.length && lane.critical[at][1] <= start) at++;
        return at < lane.critical.length && lane.critical[at][0] < lane.bars.b[each];
      });
    }
    return lane.isCritical[index];
  }

  isWanted(lane, index) {
    const { name, details } = lane.bars;
    if (this.state.onlyCritical && !this.isCritical(lane, index)) return false;
    return this.found.every(({ holds }) => holds[name[index]] || details.some((column) => holds[column[index]]));
  }

  // Of the bars there the shortest, since a wait may lie within an op.
  markAt(left, top) {
    const lane = this.lanes.find((each) => each.top <= top && top < each.top + each.height);
    if (!lane || left < this.left) return null;
    const { a, b } = lane.bars;
    for (const slack of [0, 3]) {
      const from = this.x.invert(left - slack), to = this.x.invert(left + slack);
      let best = null;
      for (let index = 0; index < a.length && a[index] <= to; index++) {
        if (b[index] >= from && (best === null || b[index] - a[index] < b[best] - a[best])) best = index;
      }
      if (best !== null) return [lane, best];
    }
    return null;
  }

  factsOf([lane, index]) {
    const [start, end] = this.ends([lane, index]), name = texts[lane.bars.name[index]], { unit } = this.chart;
    const heading = this.lanes.slice(0, this.lanes.indexOf(lane)).findLast((each) => each.style === "heading");
    const facts = [["What", name], ["Row", [lane.style !== "heading" && heading?.title, lane.title].filter(Boolean).join(", ")]];
    if (lane.estimate !== null) facts.push(["Interval", `${amount(start, unit, 4)} to ${amount(end, unit, 4)}`]);
    if (this.chart.is_timeline) {
      const path = this.isCritical(lane, index) ? ", on the critical path" : "";
      const held = texts[lane.bars.group[index]] === "held" ? ", held" : "";
      facts.push(["Time", `${amount(end - start, unit)} from ${amount(start, unit, 6)}${path}${held}`]);
    }
    return [...facts, ...this.detailsOf(lane.bars, index).filter(([, text]) => text !== name)];
  }

  first() {
    const filled = this.lanes.filter((lane) => lane.bars.a.length);
    return [filled.find((lane) => lane.style === "marked") ?? filled[0], 0];
  }

  // Sideways it skips what a search has dimmed. Up and down it goes to the bar that is nearest in time.
  moved([lane, index], key) {
    const filled = this.lanes.filter((each) => each.bars.a.length), count = lane.bars.a.length;
    if (key === "ArrowUp" || key === "ArrowDown") {
      const [start] = this.ends([lane, index]), other = filled[filled.indexOf(lane) + (key === "ArrowUp" ? -1 : 1)];
      if (!other) return [lane, index];
      const at = other.bars.b.findIndex((end) => end > start);
      return [other, at < 0 ? other.bars.a.length - 1 : at];
    }
    for (let at = index, next; (next = stepped(at, count, key)) !== at; at = next) {
      if (!key.startsWith("Arrow") || this.isWanted(lane, next)) return [lane, next];
    }
    return [lane, index];
  }

  choose(mark) {
    if (mark && this.state.zoom) {
      const [start, end] = this.ends(mark), [from, to] = this.range;
      if (end < from || start > to) this.setZoom([start - (to - from) / 2, start + (to - from) / 2]);
    }
    super.choose(mark);
  }

  clicked(event) {
    const ends = this.drag?.sort((x, y) => x - y);
    this.drag = null;
    if (ends && ends[1] - ends[0] > 4) this.zoomTo(ends.map(this.x.invert));
    else super.clicked(event);
  }

  pressed(key) {
    const [from, to] = this.chosen ? this.ends(this.chosen) : this.range, middle = (from + to) / 2;
    const action = {
      "Enter": () => this.zoomToMark(this.chosen),
      "+": () => this.zoomBy(0.5, middle),
      "=": () => this.zoomBy(0.5, middle),
      "-": () => this.zoomBy(2, middle),
      "0": () => this.zoomTo(null),
    }[this.chart.is_timeline && key];
    action?.();
    return Boolean(action) || super.pressed(key);
  }

  setZoom(span) {
    const [low, high] = this.whole, length = span ? Math.max(span[1] - span[0], 1) : Infinity;
    const from = span && Math.min(Math.max(span[0], low), high - length);
    this.state.zoom = length < high - low ? [from, from + length] : null;
  }

  zoomTo(span) {
    this.setZoom(span);
    this.draw();
  }

  zoomBy(factor, around) {
    this.zoomTo(this.range.map((edge) => around + (edge - around) * factor));
  }

  zoomToMark(mark) {
    const [start, end] = mark ? this.ends(mark) : this.whole, margin = (end - start) / 20;
    this.zoomTo([start - margin, end + margin]);
  }
}
