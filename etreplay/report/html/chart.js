// What all charts share: a canvas with a legend, a tooltip, the keyboard, and the chosen mark's facts as text.
// They are canvases, because 100,000 SVG elements would stall the page. Trace text is only ever set as textContent.

const FONT = "12px system-ui, sans-serif";
const BAR_INK = "#14171b";
const COLOURS = {
  blue: ["forward", "compute", "original", "op", "step", "unchanged"],
  orange: ["backward", "replay"],
  green: ["optimizer", "host work", "improvement", "faster"],
  purple: ["communication", "transfer"],
  yellow: ["data", "loading", "inconclusive"],
  teal: ["held"],
  pale: ["waiting", "waiting for other ranks"],
  brown: ["starting kernels"],
  red: ["regression", "slower", "the profiler's overhead"],
};
let texts;

const hueOf = (group) => Object.keys(COLOURS).find((hue) => COLOURS[hue].includes(group)) ?? "grey";

function make(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A chart's choices are kept in the history entry, so that they come back with the page.
function remembered(section, initial) {
  const key = [...document.querySelectorAll(".chart")].indexOf(section);
  const state = { ...initial, ...history.state?.[key] };
  let timer;
  const save = () => history.replaceState({ ...history.state, [key]: { ...state } }, "");
  return new Proxy(state, {
    set(_, name, value) {
      state[name] = value;
      timer ??= setTimeout(() => ((timer = null), save()), 0);
      return true;
    },
  });
}

// Which of the texts hold each of the words.
function matching(words) {
  matching.lowered ??= texts.map((text) => text.toLowerCase());
  const wanted = words.toLowerCase().split(/\s+/).filter(Boolean);
  return wanted.map((word) => ({ word, holds: matching.lowered.map((text) => text.includes(word)) }));
}

function scale(from, to, start, end, isLog = false) {
  const warp = isLog ? Math.log : Number, low = warp(from), range = warp(to) - low || 1;
  const place = (value) => start + ((warp(value) - low) / range) * (end - start);
  place.invert = (position) => low + ((position - start) / (end - start)) * range;
  return place;
}

// A kind of chart adds `draw`, `markAt`, `factsOf`, `first` and `moved`.
class Chart {
  constructor(section, chart, groups, keys) {
    Object.assign(this, { chart, bar: section.querySelector(".bar"), chosen: null });
    this.canvas = make("canvas", { tabIndex: 0, role: "application", ariaLabel: `${chart.title}. ${keys}` });
    this.reading = make("dl", { className: "facts reading", ariaLive: "polite" });
    this.legend = make("div", { className: "legend" });
    this.hues = new Map(groups.map((group) => [group, hueOf(texts[group])]));
    for (const hue of groups.length > 1 ? new Set(this.hues.values()) : []) {
      this.addLegend(groups.filter((group) => this.hues.get(group) === hue).map((group) => texts[group]).join(" or "), hue);
    }
    this.bar.append(this.legend);
    this.bar.after(this.canvas, this.reading, make("p", { className: "note keys" }, keys));
    this.canvas.addEventListener("pointermove", (event) => this.showTooltip(event));
    this.canvas.addEventListener("pointerleave", () => (document.getElementById("tooltip").hidden = true));
    this.canvas.addEventListener("pointerup", (event) => this.clicked(event));
    this.canvas.addEventListener("keydown", (event) => {
      if (!(event.ctrlKey || event.metaKey || event.altKey) && this.pressed(event.key)) event.preventDefault();
    });
  }

  start() {
    this.draw();
    new ResizeObserver(() => this.width !== this.canvas.clientWidth && this.draw()).observe(this.bar);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
  }

  addLegend(text, hue, className = "") {
    const entry = make("span", { className }, text);
    entry.style.setProperty("--swatch", `var(--${hue})`);
    this.legend.append(entry);
  }

  // Sizes and clears the canvas.
  open(height) {
    const { canvas } = this, style = getComputedStyle(document.documentElement);
    canvas.style.height = `${height}px`;
    this.width = canvas.clientWidth;
    Object.assign(canvas, { width: this.width * devicePixelRatio, height: height * devicePixelRatio });
    const names = [...Object.keys(COLOURS), "grey", "ink", "faint", "grid", "critical"];
    this.colours = Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`)]));
    this.context = Object.assign(canvas.getContext("2d"), { font: FONT, textBaseline: "middle" });
    this.context.scale(devicePixelRatio, devicePixelRatio);
  }

  colourOf(group) {
    return this.colours[this.hues.get(group)];
  }

  label(text, x, y, align, colour = this.colours.faint) {
    Object.assign(this.context, { fillStyle: colour, textAlign: align }).fillText(text, x, y);
  }

  fill(colour, ...box) {
    Object.assign(this.context, { fillStyle: colour }).fillRect(...box);
  }

  // The text, cut short to fit. Empty if too little of it would be left.
  fitted(text, width) {
    const start = text.slice(0, Math.ceil(width / 3)), full = this.context.measureText(start).width;
    if (start === text && full <= width) return text;
    const kept = Math.floor((start.length * (width - 10)) / full);
    return kept >= 3 ? `${start.slice(0, kept)}…` : "";
  }

  detailsOf(marks, index) {
    return marks.details.map((column, at) => [this.chart.fields[at], texts[column[index]]]);
  }

  facts(mark) {
    return mark === null ? [] : this.factsOf(mark).filter(([, text]) => text);
  }

  choose(mark) {
    this.chosen = mark;
    this.reading.replaceChildren(...this.facts(mark).flatMap(([name, text]) => [make("dt", {}, name), make("dd", {}, text)]));
    this.draw();
  }

  clicked(event) {
    this.choose(this.markAt(event.offsetX, event.offsetY));
  }

  // Returns whether the key is the chart's.
  pressed(key) {
    if (key === "Escape") this.choose(null);
    else if (!/^(Arrow|Home|End)/.test(key)) return false;
    else if (this.chosen === null && key.startsWith("Arrow")) this.choose(this.first());
    else this.choose(this.moved(this.chosen ?? this.first(), key));
    return true;
  }

  showTooltip(event) {
    const tooltip = document.getElementById("tooltip"), facts = this.facts(this.markAt(event.offsetX, event.offsetY));
    tooltip.hidden = !facts.length;
    const lines = facts.map(([name, text], at) => (at ? `${name}: ${text}` : text));
    tooltip.textContent = lines.map((line) => (line.length > 200 ? `${line.slice(0, 200)}… (click for all)` : line)).join("\n");
    tooltip.style.left = "0";
    tooltip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20), 0)}px`;
    tooltip.style.top = `${Math.min(event.clientY + 14, innerHeight - tooltip.offsetHeight - 8)}px`;
  }
}

// The position that a key leads to, among `count` marks in a row.
function stepped(index, count, key) {
  const wanted = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: count - 1 }[key] ?? index;
  return Math.min(Math.max(wanted, 0), count - 1);
}
