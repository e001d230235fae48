// A long table. Sorting and searching cover every row; only one page of them is in the document.

const PAGE_ROWS = 30, LONG_TEXT = 60;
const microseconds = new Intl.NumberFormat("en", { minimumFractionDigits: 1, maximumFractionDigits: 1 });

class Grid {
  constructor(section, { title, columns }) {
    const state = (this.state = remembered(section, { words: "", column: null, isAscending: true, first: 0 }));
    Object.assign(this, { columns, all: [...columns[0].texts.keys()], body: make("tbody") });
    const oninput = (event) => (Object.assign(state, { words: event.target.value, first: 0 }), this.search());
    const search = { type: "search", placeholder: "Search", ariaLabel: `Search ${title}`, autocomplete: "off" };
    const turn = (pages) => () => ((state.first += pages * PAGE_ROWS), this.show());
    this.count = make("span", { className: "note", role: "status" });
    this.buttons = [make("button", { onclick: turn(-1) }, "Previous"), make("button", { onclick: turn(1) }, "Next")];
    this.headers = columns.map((column, at) =>
      make("th", { className: column.texts ? "text" : "number" }, make("button", { onclick: () => this.sortBy(at) }, column.title)),
    );
    const bar = section.querySelector(".bar"), table = make("table", {}, make("thead", {}, make("tr", {}, ...this.headers)), this.body);
    bar.append(make("input", { ...search, value: state.words, oninput }), this.count, make("span", {}, this.buttons[0], " ", this.buttons[1]));
    bar.after(make("div", { className: "scroll grid" }, table));
  }

  start() {
    const { column, isAscending } = this.state;
    this.headers.forEach((header, at) => (header.ariaSort = at !== column ? null : isAscending ? "ascending" : "descending"));
    this.sorted = this.all;
    if (column !== null) {
      const keys = this.keysOf(this.columns[column]), sign = isAscending ? 1 : -1;
      const known = this.all.filter((row) => keys[row] !== null).sort((a, b) => sign * (keys[a] - keys[b]));
      this.sorted = known.concat(this.all.filter((row) => keys[row] === null));
    }
    this.search();
  }

  keysOf(column) {
    if (!column.texts) return column.numbers;
    const inOrder = [...new Set(column.texts)].sort((a, b) => (texts[a] < texts[b] ? -1 : 1));
    const places = new Map(inOrder.map((text, place) => [text, place]));
    return column.texts.map((text) => places.get(text));
  }

  // Times begin with the longest.
  sortBy(column) {
    const isAscending = column === this.state.column ? !this.state.isAscending : !isTime(this.columns[column]);
    Object.assign(this.state, { column, isAscending, first: 0 });
    this.start();
  }

  // Every word must occur in one of the row's texts, or be one of its numbers other than a time.
  search() {
    this.found = this.sorted;
    for (const { word, holds } of this.state.words ? matching(this.state.words) : []) {
      const has = (row) => (column) => (column.texts ? holds[column.texts[row]] : !isTime(column) && column.numbers[row] === +word);
      this.found = this.found.filter((row) => this.columns.some(has(row)));
    }
    this.show();
  }

  show() {
    const { first } = this.state, rows = this.found.slice(first, first + PAGE_ROWS);
    this.body.replaceChildren(...rows.map((row) => make("tr", {}, ...this.columns.map((column) => cell(column, row)))));
    const [from, to, total] = [first + 1, first + rows.length, this.found.length].map((n) => n.toLocaleString("en"));
    this.count.textContent = rows.length ? `${from} to ${to} of ${total}` : "Nothing matches";
    this.buttons[0].disabled = first === 0;
    this.buttons[1].disabled = first + PAGE_ROWS >= this.found.length;
  }
}

const isTime = (column) => column.title.endsWith("µs");

function cell(column, row) {
  if (!column.texts) {
    const value = column.numbers[row];
    return make("td", { className: "number" }, value === null ? "-" : isTime(column) ? microseconds.format(value) : String(value));
  }
  const text = texts[column.texts[row]];
  return make("td", { className: "text" }, text.length > LONG_TEXT ? make("div", { className: "long", tabIndex: 0 }, text) : text);
}
