// The timeline: for the original and the replay, rows of phases and modules above the ops that they hold.

const ROW_HEIGHT = 24;
const SIDE_GAP = 14;
const MODULE_ROWS = 3;
const LEAST_NAMED_WIDTH = 22;

// "blocks.3.mlp.up" lies in "blocks.3", "blocks.3.mlp" and itself. Without modules, labels stand in.
function placesOf(row) {
  const names = textOf("module", row).split(/\.(?!\d+(?:\.|$))/).filter(Boolean);
  if (names.length) return names.map((name, depth) => [names.slice(0, depth + 1).join("."), name]);
  return hasModules ? [] : textOf("scope", row).split(" / ").filter(Boolean).map((label) => [label, label]);
}
const hasModules = allRows.some((row) => textOf("module", row));

// Joins neighbouring ops for which `placeOf` gives the same path. A bar is [row, start, end, path, name].
function bands(bars, placeOf) {
  const found = [];
  for (const [row, start, end] of bars) {
    const place = placeOf(row), last = found.at(-1);
    if (!place) continue;
    const continues = last && last[3] === place[0] && textOf("phase", last[0]) === textOf("phase", row);
    if (continues) last[2] = Math.max(last[2], end);
    else found.push([row, start, end, ...place]);
  }
  return found;
}

function sideRows(lanes) {
  // The bands follow the lane with the most work, which on a GPU is a stream's.
  const busy = (lane) => lane.bars.reduce((sum, [, start, end]) => sum + end - start, 0);
  const computing = lanes.filter((lane) => lane.lane !== "communication");
  const { bars } = computing.reduce((most, lane) => (busy(lane) > busy(most) ? lane : most), { bars: [] });
  const places = new Map(bars.map(([row]) => [row, placesOf(row)]));
  const depths = Array.from({ length: 8 }, (_, depth) => bands(bars, (row) => places.get(row)[depth]));
  // A level with one name for all, such as a wrapper around the model, tells nothing apart.
  const telling = depths.filter((level) => new Set(level.map((band) => band[3])).size > 1).slice(0, MODULE_ROWS);
  const phases = bands(bars, (row) => [textOf("phase", row), textOf("phase", row)]);
  return [
    { title: lanes[0].side, bars: phases, isBand: true, isFirst: true },
    ...telling.map((level, index) => ({ title: index ? "" : hasModules ? "modules" : "labels", bars: level, isBand: true })),
    ...lanes.map(({ lane, bars }) => ({ title: lane === "communication" ? lane : `ops, ${lane}`, bars })),
  ];
}

function timelineRows(rank) {
  const sides = ["original", "replay"].map((side) => rank.lanes.filter((lane) => lane.side === side));
  const rows = sides.filter((lanes) => lanes.length).flatMap(sideRows);
  let top = 8 - SIDE_GAP;
  for (const row of rows) {
    row.top = top += row.isFirst ? SIDE_GAP : 0;
    top += ROW_HEIGHT;
  }
  return rows;
}

// The text, cut short to fit. Empty if too little of it would be left.
function fitted(context, text, width) {
  const full = context.measureText(text).width;
  if (full <= width) return text;
  const kept = Math.floor((text.length * (width - 10)) / full);
  return kept >= 3 ? `${text.slice(0, kept)}…` : "";
}

function timelineChart() {
  const canvas = element("timeline");
  let zoom = null, dragStart = null, snapshot, plot, x, rows = [];

  function drawRow({ title, bars, top, isBand, isFirst }, chosen) {
    const { context, colours } = plot, middle = top + ROW_HEIGHT / 2;
    context.font = isFirst ? `bold ${FONT}` : FONT;
    label(plot, title, plot.left - 10, middle, "right", isFirst ? colours.ink : colours.faint);
    context.font = FONT;
    for (const [row, start, end, , bandName] of bars) {
      const left = Math.max(x(start), plot.left), width = Math.min(x(end), plot.right) - left;
      if (width < 0) continue;
      context.globalAlpha = isBand ? 0.28 : chosen && !chosen.has(row) ? 0.15 : 1;
      context.fillStyle = colourOf(row, colours);
      context.fillRect(left, top + 1, width > 4 ? width - 1 : Math.max(width, 0.1), ROW_HEIGHT - 2);
      context.globalAlpha = 1;
      if (width < LEAST_NAMED_WIDTH) continue;
      const name = fitted(context, bandName ?? textOf("name", row).replace(/^\w+::_?/, ""), width - 4);
      label(plot, name, left + width / 2, middle, "center", isBand ? colours.ink : "#fff");
    }
  }

  function labelWidth() {
    const context = Object.assign(canvas.getContext("2d"), { font: `bold ${FONT}` });
    return Math.max(0, ...rows.map((row) => context.measureText(row.title).width)) + 14;
  }

  function draw() {
    rows = shownRank.rows ??= timelineRows(shownRank);
    element("timeline-section").hidden = !data.ranks.some((rank) => rank.lanes.length);
    element("critical-choice").hidden = !shownRank.critical.length;
    element("zoom-out").disabled = !zoom;
    plot = openPlot(canvas, (rows.at(-1)?.top ?? 0) + ROW_HEIGHT + 28, labelWidth());
    const end = rows.reduce((last, row) => row.bars.reduce((a, bar) => Math.max(a, bar[2]), last), 0);
    const [from, to] = zoom ?? [0, end];
    x = scale(from, to, plot.left, plot.right);
    for (const tick of roundTicks(from, to, (plot.right - plot.left) / 90)) xTick(plot, x(tick), duration(tick, 7));
    const chosen = element("critical").checked ? new Set(shownRank.critical) : null;
    for (const row of rows) drawRow(row, chosen);
  }

  function barAt(left, top) {
    const bars = rows.find((row) => row.top <= top && top < row.top + ROW_HEIGHT)?.bars ?? [];
    const within = (slack) => bars.find(([, start, end]) => x(start) - slack <= left && left <= x(end) + slack);
    return left >= plot.left ? (within(0) ?? within(1)) : undefined;
  }

  function zoomTo(span) {
    zoom = span && [span[0], Math.max(span[1], span[0] + 1)];
    draw();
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
    if (dragStart === null) return;
    const ends = [dragStart, inside(event)].sort((a, b) => a - b);
    const band = barAt(event.offsetX, event.offsetY);
    dragStart = null;
    zoomTo(ends[1] - ends[0] > 4 ? ends.map(x.invert) : band?.[3] === undefined ? zoom : band.slice(1, 3));
  });
  canvas.addEventListener("dblclick", () => zoomTo(null));
  element("zoom-out").addEventListener("click", () => zoomTo(null));
  addTooltip(canvas, (left, top) => {
    const [row, start, end, path] = barAt(left, top) ?? [];
    return row !== undefined && (path === undefined ? describe(row) : `${path}\n${duration(end - start)}`);
  });
  return draw;
}
