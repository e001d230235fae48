"use strict";
// Numbers for people, in the units that charts name.

const decimal = (unit) => ["P", "T", "G", "M", "k", ""].map((prefix, at) => [1000 ** (5 - at), ` ${prefix}${unit}`]);
const UNITS = {
  "us": [[1e6, " s"], [1e3, " ms"], [1, " µs"]],
  "bytes": [[2 ** 30, " GiB"], [2 ** 20, " MiB"], [2 ** 10, " KiB"], [1, " B"]],
  "share": [[0.01, "%"]],
  "count": [[1, ""]],
  "FLOP/B": [[1, " FLOP/B"]],
  "FLOP/s": decimal("FLOP/s"),
  "B/s": decimal("B/s"),
};

const unitFor = (value, unit) => UNITS[unit].find(([size]) => Math.abs(value) >= size) ?? UNITS[unit].at(-1);

function amount(value, unit, digits = 3) {
  const [size, name] = unitFor(value, unit);
  const number = (value / size).toLocaleString("en", { maximumSignificantDigits: unit === "count" ? 15 : digits });
  return value ? number + name : "0";
}

function roundTicks(from, to, wanted, unit) {
  const [size] = unitFor(Math.max(-from, to), unit);
  const rough = Math.max((to - from || 1) / Math.max(wanted, 1), unit === "count" ? 1 : 0) / size;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = size * power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, index) => (first + index) * step);
}

function logTicks(from, to, wanted, unit) {
  const base = unit === "bytes" ? 4 : 10, power = (value) => Math.log(value) / Math.log(base);
  const first = Math.ceil(power(from)), stride = Math.ceil(power(to / from) / Math.max(wanted, 1));
  const count = Math.floor((power(to) - first) / stride) + 1;
  if (count < 3 && stride === 1) {
    const factors = base === 4 ? [1, 2] : to / from < 10 ? [1, 1.5, 2, 3, 5, 7] : [1, 2, 5];
    const near = [-1, 0, 1].flatMap((decade) => factors.map((factor) => factor * base ** (first + decade)));
    return near.filter((tick) => from <= tick && tick <= to);
  }
  return Array.from({ length: count }, (_, index) => base ** (first + index * stride));
}
