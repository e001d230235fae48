// The table of all ops. Sorting and searching cover every op; only one page of them is in the document.

const PAGE_ROWS = 50;
const microseconds = new Intl.NumberFormat("en", { minimumFractionDigits: 1, maximumFractionDigits: 1 });
const textOrder = [];
[...data.strings.keys()]
  .sort((a, b) => (data.strings[a] < data.strings[b] ? -1 : 1))
  .forEach((string, place) => (textOrder[string] = place));

function textColumn(title, name) {
  const key = (row) => textOrder[data.text[name][row]];
  const visible = data.text[name].some((string) => string !== data.text[name][0]);
  return { title, kind: "text", key, show: (row) => textOf(name, row), visible };
}

function numberColumn(title, key, format = String) {
  const show = (row) => (key(row) === null ? "-" : format(key(row)));
  return { title, kind: "number", key, show, visible: allRows.some((row) => key(row) !== null) };
}

function difference(row) {
  const [replay, original] = [numbers.replay[row], numbers.original[row]];
  if (original === null || (replay === null && textOf("status", row) !== "skipped")) return null;
  return (replay ?? 0) - original;
}

const columns = [
  { ...numberColumn("Rank", (row) => numbers.rank[row]), visible: severalRanks, ascending: true },
  { ...numberColumn("Node", (row) => numbers.node[row]), ascending: true },
  { ...textColumn("Operator", "name"), visible: true },
  textColumn("Shapes", "shapes"),
  textColumn("Phase", "phase"),
  textColumn("Module", "module"),
  textColumn("Source", "source"),
  textColumn("Scope", "scope"),
  textColumn("Status", "status"),
  textColumn("Clock", "clock"),
  numberColumn("Replay µs", (row) => numbers.replay[row], microseconds.format),
  numberColumn("Original µs", (row) => numbers.original[row], microseconds.format),
  numberColumn("Difference µs", difference, (us) => (us > 0 ? "+" : "") + microseconds.format(us)),
].filter((column) => column.visible);

let sortedRows = allRows, foundRows = allRows, firstShown = 0;

function showPage(first) {
  firstShown = first;
  const rows = foundRows.slice(first, first + PAGE_ROWS);
  const body = element("ops").tBodies[0];
  body.replaceChildren();
  for (const row of rows) {
    const line = body.insertRow();
    for (const column of columns) {
      Object.assign(line.insertCell(), { className: column.kind, textContent: column.show(row) });
    }
  }
  const [from, to, total] = [first + 1, first + rows.length, foundRows.length].map((n) => n.toLocaleString("en"));
  element("count").textContent = rows.length ? `${from} to ${to} of ${total}` : "No op matches";
  element("previous").disabled = first === 0;
  element("next").disabled = first + PAGE_ROWS >= foundRows.length;
}

// Every word must occur in one of the op's texts, or be its node id.
function search() {
  const lowered = data.strings.map((string) => string.toLowerCase());
  const texts = Object.values(data.text);
  foundRows = sortedRows;
  for (const word of element("search").value.toLowerCase().split(/\s+/).filter(Boolean)) {
    const matches = lowered.map((string) => string.includes(word));
    foundRows = foundRows.filter((row) => numbers.node[row] === +word || texts.some((text) => matches[text[row]]));
  }
  showPage(0);
}

function sortBy(column, header) {
  const current = header.getAttribute("aria-sort");
  const ascending = current ? current === "descending" : column.ascending || column.kind === "text";
  for (const cell of header.parentElement.cells) cell.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const keys = allRows.map(column.key), sign = ascending ? 1 : -1;
  const known = allRows.filter((row) => keys[row] !== null).sort((a, b) => sign * (keys[a] - keys[b]));
  sortedRows = known.concat(allRows.filter((row) => keys[row] === null));
  search();
}

function revealOp(row) {
  element("search").value = "";
  foundRows = sortedRows;
  showPage(foundRows.indexOf(row));
  element("ops-section").scrollIntoView();
}

for (const column of columns) {
  const header = Object.assign(document.createElement("th"), { className: column.kind });
  header.append(Object.assign(document.createElement("button"), { textContent: column.title }));
  header.addEventListener("click", () => sortBy(column, header));
  element("ops").tHead.rows[0].append(header);
}
element("search").addEventListener("input", search);
element("previous").addEventListener("click", () => showPage(Math.max(firstShown - PAGE_ROWS, 0)));
element("next").addEventListener("click", () => showPage(firstShown + PAGE_ROWS));
element("ops-section").hidden = !allRows.length;
showPage(0);
