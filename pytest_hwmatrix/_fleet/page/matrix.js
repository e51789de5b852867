// The table: its rows, a few at a time, and the keyboard's way through it.

// Drawing more cells than this at once would be felt.
const CELLS_PER_PAGE = 700;
// With more columns than this, a cell has room only for its symbol.
const WIDE = 8;
const BADGES = {
  divergent: "diverges", never: "never ran", gap: "gap", untouched: "device unused", also: "used another backend", shared: "only shared",
};

const byNumber = (one, other) => one.localeCompare(other, "en", { numeric: true });
const byId = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    (groups.get(key) || groups.set(key, []).get(key)).push(item);
  }
  return groups;
}

class Matrix {
  // `change` is called with the part of the state that a click changes.
  constructor(results, change) {
    Object.assign(this, { results, change, table: byId("matrix"), body: byId("matrix").tBodies[0] });
    byId("more").onclick = () => this.drawLater();
    byId("earlier").onclick = () => this.drawEarlier();
    this.body.addEventListener("keydown", (event) => this.move(event));
    this.body.addEventListener("focusin", (event) => this.makeTabStop(event.target));
  }

  show(tests, state) {
    const field = state.columns === "runners" ? "runner" : "backend";
    this.lanes = this.results.lanesFor(state);
    this.columns = [...groupBy(this.lanes, (at) => this.results.lanes[at][field])];
    if (field === "runner") this.columns.sort(([one], [other]) => byNumber(one, other));
    this.byFile = state.rows === "files";
    this.items = this.byFile ? [...groupBy(tests, (test) => test.file)] : tests;
    this.pageSize = Math.min(100, Math.max(20, Math.floor(CELLS_PER_PAGE / (this.columns.length + 1))));
    const open = Math.max(0, this.items.findIndex((test) => test.id === state.test));
    this.first = this.end = open - (open % this.pageSize);
    const headings = [this.byFile ? "file" : "test", ...this.columns.map(([name]) => name)];
    this.table.tHead.replaceChildren(element("tr", {}, ...headings.map((name) => element("th", { scope: "col" }, name))));
    this.table.classList.toggle("wide", this.columns.length > WIDE);
    this.body.replaceChildren();
    this.drawLater();
    this.makeTabStop(this.body.querySelector("button"));
  }

  // Marks the row of that test, and returns it if it is drawn.
  mark(id) {
    const rows = [...this.body.rows];
    for (const row of rows) row.classList.toggle("open", row.dataset.test === id);
    return rows.find((row) => row.dataset.test === id);
  }

  drawLater() {
    const start = this.end;
    this.end = Math.min(this.items.length, start + this.pageSize);
    this.body.append(...this.rows(start, this.end));
  }

  drawEarlier() {
    const end = this.first;
    this.first = Math.max(0, end - this.pageSize);
    this.body.prepend(...this.rows(this.first, end));
  }

  rows(start, end) {
    for (const [id, left] of [["earlier", this.first], ["more", this.items.length - this.end]]) {
      Object.assign(byId(id), { hidden: !left, textContent: `Show ${id} (${left} left)` });
    }
    return this.items.slice(start, end).map((item) => (this.byFile ? this.fileRow(...item) : this.testRow(item)));
  }

  testRow(test) {
    const failures = this.results.of(test, this.lanes).filter(([result]) => result.look === "bad" && result.message);
    const [worst, lane] = failures.find(([, each]) => each.evidence === "real") || failures[0] || [];
    const message = worst
      ? [lane.evidence !== "real" && lane.evidence, worst.where, worst.message].filter(Boolean).join(": ")
      : test.remarks.never;
    const cells = this.columns.map(([, lanes]) => {
      const found = this.results.of(test, lanes).map(([result]) => result);
      if (!found.length) return null;
      const [{ symbol, outcome, look, label }] = found;
      const alike = found.filter((result) => result.outcome === outcome).length;
      const words = look === "bad" && alike < found.length ? `${label} ${alike}/${found.length}` : label;
      return { look, title: words, children: [symbol, element("span", {}, ` ${words}`)] };
    });
    const badges = Object.keys(test.remarks).map((view) => BADGES[view]);
    const row = this.row(test.id, badges, message, cells, () => this.change({ test: test.id }));
    row.dataset.test = test.id;
    return row;
  }

  fileRow(file, tests) {
    const { results } = this.results;
    const cells = this.columns.map(([, lanes]) => {
      const outcomes = Object.keys(OUTCOMES);
      const counts = new Array(outcomes.length + 1).fill(0);
      for (const { row } of tests) {
        counts[lanes.reduce((worst, at) => Math.min(worst, results[row[at]]?.rank ?? worst), outcomes.length)]++;
      }
      const present = outcomes.map((outcome, rank) => [outcome, counts[rank]]).filter(([, count]) => count);
      return present.length && {
        look: OUTCOMES[present[0][0]].look,
        title: present.map(([outcome, count]) => `${count} ${outcome}`).join(", "),
        children: [present.map(([outcome, count]) => `${OUTCOMES[outcome].symbol}${count}`).join(" ")],
      };
    });
    const never = tests.filter((test) => test.remarks.never).length;
    return this.row(file, never ? [`${never} never ran`] : [], "", cells, () => this.change({ file, rows: "tests" }));
  }

  row(name, badges, message, cells, onclick) {
    const button = (properties, ...children) => element("button", { type: "button", tabIndex: -1, onclick, ...properties }, ...children);
    const label = button(
      {}, name, ...badges.map((badge) => element("span", { className: "badge" }, badge)),
      message && element("span", { className: "message" }, message),
    );
    return element("tr", {}, element("th", { scope: "row" }, label), ...cells.map((cell, at) => {
      if (!cell) return element("td");
      const [column, [lane]] = this.columns[at];
      const look = this.results.lanes[lane].evidence === "real" ? cell.look : `${cell.look} unreal`;
      const inner = button({ className: look, title: `${column}: ${cell.title}` }, ...cell.children);
      inner.dataset.column = column;
      return element("td", {}, inner);
    }));
  }

  // The matrix is one stop for the Tab key.
  makeTabStop(button) {
    if (this.tabStop) this.tabStop.tabIndex = -1;
    this.tabStop = button;
    if (button) button.tabIndex = 0;
  }

  move(event) {
    const [down, right] = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key] || [];
    if (down === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    const cell = event.target.parentElement;
    let row = cell.parentElement;
    if (down > 0 && !row.nextSibling) this.drawLater();
    if (down < 0 && !row.previousSibling) this.drawEarlier();
    if (down) row = down > 0 ? row.nextSibling : row.previousSibling;
    // Past empty cells: onwards within a row, and to the left on entering one.
    let at = cell.cellIndex + right;
    while (row?.cells[at] && !row.cells[at].firstChild) at += right || -1;
    row?.cells[at]?.firstChild.focus();
  }
}
