"use strict";

// Every outcome has a symbol and a word, so that nothing depends on colour. Worst first.
const OUTCOMES = {
  failed: ["✗", "bad"], error: ["!", "bad"], xpassed: ["X", "odd"], xfailed: ["x", "odd"], passed: ["✓", "good"],
  "would-run": ["→", "plan"], skipped: ["–", "idle"], "not-run": ["∅", "idle"], deselected: ["/", "idle"],
};
// Rows are drawn a page at a time, which keeps 20,000 tests quick.
const PAGE = 200;

const byId = (id) => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function readTests(data) {
  return data.tests.map(([id, numbers, never, gap, remark]) => {
    const cells = numbers.map((number) => data.cells[number]);
    const reasons = cells.map((cell) => (cell ? cell[2] : ""));
    return {
      id, cells, never, gap, remark,
      file: id.split("::")[0],
      failed: cells.some((cell) => cell && OUTCOMES[cell[0]][1] === "bad"),
      words: [id, remark, ...reasons].join("\n").toLowerCase(),
    };
  });
}

function runnerCard(runner) {
  const counts = Object.keys(OUTCOMES).filter((outcome) => runner.counts[outcome]);
  return element(
    "article", { className: runner.evidence === "real" ? "" : "unreal" },
    element("h2", {}, runner.name, " ", element("span", { className: runner.complete ? "faint" : "alarm" }, `(${runner.state})`)),
    element("p", {}, runner.hardware),
    element("p", { className: "faint" }, counts.map((outcome) => `${runner.counts[outcome]} ${outcome}`).join(", ")),
    ...runner.troubles.map((trouble) => element("p", { className: "alarm" }, trouble)),
  );
}

function showDetail(title, lines) {
  const close = element("button", { type: "button", onclick: () => (byId("detail").hidden = true) }, "Close");
  byId("detail").replaceChildren(close, element("h2", {}, title), ...lines.map((line) => element("p", {}, line)));
  byId("detail").hidden = false;
}

function describeCell(column, [outcome, runner, reason]) {
  return `${column}: ${outcome} on ${runner}${reason ? `. ${reason}` : ""}`;
}

function row(label, badge, onclick, cells) {
  const button = element("button", { type: "button", onclick }, label);
  if (badge) button.append(element("span", { className: "badge" }, badge));
  return element("tr", {}, element("th", { scope: "row" }, button), ...cells.map((cell) => element("td", {}, cell || "")));
}

function testRow(test, columns) {
  const lines = test.cells.map((cell, at) => cell && describeCell(columns[at], cell));
  const explain = (chosen) => () => showDetail(test.id, [...chosen, test.remark].filter(Boolean));
  const cells = test.cells.map((cell, at) => {
    if (!cell) return null;
    const [symbol, className] = OUTCOMES[cell[0]];
    return element("button", { type: "button", className, onclick: explain([lines[at]]) }, `${symbol} ${cell[0]}`);
  });
  return row(test.id, test.never ? "never ran" : test.gap ? "gap" : "", explain(lines), cells);
}

function tally(values) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) || 0) + 1);
  return counts;
}

function fileCell(file, tests, column, at) {
  const cells = tests.map((test) => test.cells[at]).filter(Boolean);
  if (!cells.length) return null;
  const counts = tally(cells.map((cell) => cell[0]));
  const present = Object.keys(OUTCOMES).filter((outcome) => counts.has(outcome));
  const bad = OUTCOMES[present[0]][1] === "bad";
  const explain = () => {
    const reasons = [...tally(cells.map((cell) => describeCell(column, cell)))].sort((one, other) => other[1] - one[1]);
    showDetail(file, reasons.slice(0, PAGE).map(([line, count]) => `${count} × ${line}`));
  };
  const button = element(
    "button",
    {
      type: "button", onclick: explain,
      className: !bad && counts.has("passed") ? "good" : OUTCOMES[present[0]][1],
      title: present.map((outcome) => `${counts.get(outcome)} ${outcome}`).join(", "),
    },
    present.map((outcome) => `${OUTCOMES[outcome][0]}${counts.get(outcome)}`).join(" "),
  );
  button.style.setProperty("--share", `${(100 * (counts.get("passed") || 0)) / cells.length}%`);
  return button;
}

function start() {
  const data = JSON.parse(byId("data").textContent);
  const tests = readTests(data);
  let pending = [];

  function drawPage() {
    document.querySelector("tbody").append(...pending.splice(0, PAGE).map((draw) => draw()));
    byId("more").hidden = !pending.length;
    byId("more").textContent = `Show more (${pending.length} left)`;
  }

  function fileRows(shown) {
    const files = new Map();
    for (const test of shown) (files.get(test.file) || files.set(test.file, []).get(test.file)).push(test);
    return [...files].map(([file, members]) => () => {
      const never = members.filter((test) => test.never).length;
      const open = () => {
        byId("search").value = file;
        byId("by-test").checked = true;
        draw();
      };
      return row(file, never ? `${never} never ran` : "", open, data.columns.map((column, at) => fileCell(file, members, column, at)));
    });
  }

  function draw() {
    const query = byId("search").value.trim().toLowerCase();
    const wanted = ["never", "failed", "gap"].filter((flag) => byId(flag === "gap" ? "only-gaps" : `only-${flag}`).checked);
    const shown = tests.filter((test) => test.words.includes(query) && (!wanted.length || wanted.some((flag) => test[flag])));
    const byFile = byId("by-file").checked;
    pending = byFile ? fileRows(shown) : shown.map((test) => () => testRow(test, data.columns));
    const headings = [byFile ? "file" : "test", ...data.columns].map((name) => element("th", { scope: "col" }, name));
    document.querySelector("thead").replaceChildren(element("tr", {}, ...headings));
    document.querySelector("tbody").replaceChildren();
    byId("count").textContent = `${shown.length} of ${tests.length} tests`;
    drawPage();
  }

  byId("headline").textContent = data.headline;
  byId("advice").textContent = data.advice || "";
  byId("warnings").append(...data.warnings.map((warning) => element("li", {}, warning)));
  byId("runners").append(...data.runners.map(runnerCard));
  byId("legend").textContent = Object.entries(OUTCOMES).map(([outcome, [symbol]]) => `${symbol} ${outcome}`).join("  ·  ");
  byId("gaps-filter").hidden = !tests.some((test) => test.gap);
  byId("by-test").checked = tests.length <= PAGE;
  byId("by-file").checked = tests.length > PAGE;
  byId("controls").addEventListener("input", draw);
  byId("controls").addEventListener("submit", (event) => event.preventDefault());
  byId("more").addEventListener("click", drawPage);
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") byId("detail").hidden = true;
  });
  draw();
}

document.addEventListener("DOMContentLoaded", start);
