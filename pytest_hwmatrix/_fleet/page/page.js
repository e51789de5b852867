// The page: its heading, its controls and its panel, all drawn from the state in the address.

// Up to this many tests, the first view lists them. Beyond, it lists files, unless something has failed.
const FEW_TESTS = 200;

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

class Page {
  constructor(data) {
    this.results = new Results(data);
    this.matrix = new Matrix(this.results, (part) => this.change(part));
    this.controls = byId("controls").elements;
    this.drawHeading(data);
    this.listen();
    this.draw(readAddress(), { reveal: true });
  }

  drawHeading(data) {
    for (const id of ["headline", "origin", "advice"]) byId(id).textContent = data[id] || "";
    byId("headline").classList.toggle("alarm", Boolean(this.results.tests[0]?.fails));
    byId("warnings").append(...data.warnings.map((warning) => element("li", {}, warning)));
    byId("runners").append(...data.runners.map(runnerCard));
    byId("fleet").open = data.runners.length <= 4 && innerWidth > 700;
    byId("glyphs").textContent = Object.values(OUTCOMES).map((each) => `${each.symbol} ${each.meaning}`).join("  ·  ");
    const choices = {
      backend: data.lanes.map((lane) => lane.backend),
      runner: data.lanes.map((lane) => lane.runner).sort(byNumber),
      outcome: Object.keys(OUTCOMES),
    };
    for (const [name, values] of Object.entries(choices)) {
      this.controls[name].append(...[...new Set(values)].map((value) => new Option(value, value)));
    }
  }

  listen() {
    byId("controls").addEventListener("submit", (event) => event.preventDefault());
    byId("controls").addEventListener("input", ({ target }) => this.change({ [target.name]: target.value }));
    byId("file").onclick = () => this.change({ file: "", rows: "" });
    addEventListener("popstate", () => {
      this.isTyping = false;
      this.draw(readAddress(), { reveal: true });
    });
    addEventListener("keydown", (event) => event.key === "Escape" && this.state.test && this.close());
    // Out from behind the panel and the header. Not for a mouse, whose click would then end on another row.
    addEventListener("focusin", ({ target }) => {
      if (target.matches(":focus-visible")) (target.closest("tr") || target).scrollIntoView({ block: "nearest" });
    });
    addEventListener("resize", () => this.leaveRoomAtEdges());
  }

  // A search is one step in the history, and not one for each letter.
  change(part) {
    const replace = "q" in part && this.isTyping;
    this.isTyping = "q" in part;
    this.draw({ ...this.state, ...part }, { reveal: false });
    writeAddress(this.state, { replace });
  }

  close() {
    const hadFocus = byId("detail").contains(document.activeElement);
    this.change({ test: "" });
    if (hadFocus) this.matrix.tabStop?.focus();
  }

  draw(wanted, { reveal }) {
    const state = { ...wanted };
    // A link may name what this report does not have.
    for (const select of byId("controls").querySelectorAll("select")) {
      if (![...select.options].some((option) => option.value === state[select.name])) state[select.name] = "";
    }
    const { tests } = this.results;
    const isOverview = tests.length > FEW_TESTS && !tests[0].fails && !(state.q || state.show || state.file || state.test);
    const view = { ...state, rows: state.rows || (isOverview ? "files" : "tests") };
    const selection = JSON.stringify({ ...view, test: "" });
    if (selection !== this.selection || (reveal && state.test && !this.matrix.mark(state.test))) {
      this.selection = selection;
      this.shown = this.results.select(view);
      this.matrix.show(this.shown, view);
    }
    const open = view.rows === "tests" ? this.shown.find((test) => test.id === state.test) : null;
    this.state = { ...state, test: open?.id || "" };
    const isMissing = reveal && state.test && !tests.some((test) => test.id === state.test);
    byId("missing").textContent = isMissing ? `This report has no test ${state.test}.` : "";
    // A reload draws other rows, so the place that the browser remembers would be wrong.
    history.scrollRestoration = open ? "manual" : "auto";
    this.drawControls(view);
    this.drawPanel(open);
    const row = this.matrix.mark(this.state.test);
    if (row && (reveal || row.contains(document.activeElement))) row.scrollIntoView({ block: "nearest" });
  }

  drawControls(view) {
    for (const control of this.controls) {
      if (control.name && control.value !== view[control.name]) control.value = view[control.name];
    }
    Object.assign(byId("file"), { hidden: !view.file, textContent: `${view.file} ✕`, title: "Show all files" });
    byId("count").textContent = `${this.shown.length} of ${this.results.tests.length} tests`;
  }

  drawPanel(test) {
    const panel = byId("detail");
    panel.hidden = !test;
    if (test) {
      const found = groupBy(this.results.of(test, this.results.lanesFor({})), ([result]) => result);
      const paragraphs = [...found].map(([result, pairs]) => {
        const byBackend = groupBy(pairs.map(([, lane]) => lane), (lane) => [lane.backend, lane.arch].filter(Boolean).join(" "));
        const places = [...byBackend].map(([backend, lanes]) => `${backend} (${lanes.map((lane) => lane.runner).join(", ")})`);
        const heading = `${result.symbol} ${result.label} on ${places.join(", ")}${result.where ? `, at ${result.where}` : ""}`;
        return element("p", {}, element("b", {}, heading), result.message && element("span", { className: "message" }, result.message));
      });
      panel.replaceChildren(
        element("button", { type: "button", onclick: () => this.close() }, "Close"),
        element("h2", {}, test.id),
        ...paragraphs,
        ...Object.values(test.remarks).map((remark) => element("p", { className: "faint" }, remark)),
      );
    }
    this.leaveRoomAtEdges();
  }

  leaveRoomAtEdges() {
    const height = byId("detail").hidden ? 0 : byId("detail").offsetHeight;
    const header = this.matrix.table.tHead.offsetHeight;
    document.documentElement.style.scrollPaddingBlock = `${header + 8}px ${height + 8}px`;
  }
}

addEventListener("DOMContentLoaded", () => new Page(JSON.parse(byId("data").textContent)));
