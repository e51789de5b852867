"use strict";
// The report's data, and which tests a state selects.

// Every outcome has a symbol and a word, so that nothing depends on colour. Worst first.
const OUTCOMES = {
  failed: { symbol: "✗", look: "bad", meaning: "failed" },
  error: { symbol: "!", look: "bad", meaning: "error outside the test's body" },
  xpassed: { symbol: "X", look: "odd", meaning: "passed, but was expected to fail" },
  xfailed: { symbol: "x", look: "odd", meaning: "failed as expected" },
  passed: { symbol: "✓", look: "good", meaning: "passed" },
  "would-run": { symbol: "→", look: "plan", meaning: "would run on a planned machine" },
  skipped: { symbol: "–", look: "idle", meaning: "skipped" },
  "not-run": { symbol: "∅", look: "idle", meaning: "collected, but not run" },
  deselected: { symbol: "/", look: "idle", meaning: "deselected" },
};
// Each word of a search is a bit in an integer.
const MOST_WORDS = 30;

class Results {
  // A lane is one runner's results on one backend. A test's row has a result's number for each lane, or 0.
  constructor(data) {
    const order = Object.keys(OUTCOMES);
    this.lanes = data.lanes;
    this.results = data.results.map((result) => result && {
      ...result, ...OUTCOMES[result.outcome],
      label: result.outcome + (result.shared_device ? " (shared device)" : ""),
      rank: order.indexOf(result.outcome),
      text: [result.message, result.where].join(" ").toLowerCase(),
      words: result.outcome === "error" ? ["error", "failed"] : [result.outcome],
    });
    const rowFails = data.rows.map((row) => row.some((number) => this.results[number]?.look === "bad"));
    const tests = data.tests.map(([id, row, remarks = {}]) => ({
      id, remarks, row: data.rows[row], fails: rowFails[row], file: id.split("::", 1)[0], text: id.toLowerCase(),
    }));
    this.tests = [...tests.filter((test) => test.fails), ...tests.filter((test) => !test.fails)];
    this.backends = new Set(data.backends);
  }

  // The numbers of the lanes that the filters leave.
  lanesFor({ backend, runner }) {
    const fits = (lane) => (!backend || lane.backend === backend) && (!runner || lane.runner === runner);
    return this.lanes.flatMap((lane, at) => (fits(lane) ? [at] : []));
  }

  // A test's results in those lanes, worst first.
  of(test, lanes) {
    const found = lanes.filter((at) => test.row[at]).map((at) => [this.results[test.row[at]], this.lanes[at]]);
    return found.sort(([one], [other]) => one.rank - other.rank || one.label.length - other.label.length);
  }

  // What the id does not hold of a search, one result has to: "npu failed" is a failure on npu.
  select(state) {
    const pasted = this.pasted(state.q);
    const words = pasted ? [] : (state.q.toLowerCase().match(/\S+/g) || []).slice(0, MOST_WORDS);
    const bitsWhere = (holds) => words.reduce((bits, word, at) => (holds(word) ? bits | (1 << at) : bits), 0);
    // The name of a backend or an outcome means that, and is not looked for in "input" or in a message.
    const isName = (word) => this.backends.has(word) || Object.hasOwn(OUTCOMES, word);
    const free = words.map((word) => (isName(word) ? null : word));
    const bitsIn = (text) => free.reduce((bits, word, at) => (word && text.includes(word) ? bits | (1 << at) : bits), 0);
    const bitsAmong = (names) => bitsWhere((word) => names.includes(word));
    const all = (1 << words.length) - 1;
    const lanes = this.lanesFor(state);
    const backends = lanes.some((at) => this.lanes[at].is_plain) ? words.filter((word) => this.backends.has(word)) : [];
    const laneBits = this.lanes.map((lane) => bitsAmong([lane.backend, lane.runner, lane.arch].join(" ").toLowerCase().split(/[\s()/]+/)));
    const isWanted = (result) => result && (!state.outcome || result.outcome === state.outcome)
      && (state.show !== "failed" || result.look === "bad");
    const resultBits = Int32Array.from(this.results, (result) => (isWanted(result) ? bitsIn(result.text) | bitsAmong(result.words) : -1));
    return this.tests.filter((test) => {
      if (state.file && test.file !== state.file) return false;
      if (state.show && state.show !== "failed" && !test.remarks[state.show]) return false;
      if (pasted && !pasted.has(test)) return false;
      const own = bitsIn(test.text);
      // A plain test may have its device in its name.
      const named = backends.some((word) => test.text.includes(word))
        && bitsWhere((word) => backends.includes(word) && test.text.split(/[^a-z0-9]+/).includes(word));
      return lanes.some((at) => resultBits[test.row[at]] >= 0
        && (own | laneBits[at] | resultBits[test.row[at]] | (named && this.lanes[at].is_plain ? named : 0)) === all);
    });
  }

  // The tests that pytest's id, or a line of its summary, stands for. Ours leave out the backend.
  pasted(query) {
    if (!/::|\[.*\]/.test(query)) return null;
    const line = query.trim().replace(/^[A-Z]+ /, "");
    for (const id of new Set([line, line.split(" - ", 1)[0], line.replace(/ [A-Z]+\b.*/, "")])) {
      const [, name = id, parameters] = id.match(/^([^[]*)\[(.*)\]$/) || [];
      const related = this.tests.filter((test) => test.id.includes(name));
      const pieces = parameters?.split("-") || [];
      const shorter = pieces.map((_, left) => pieces.filter((_, at) => at !== left));
      for (const candidate of [id, ...shorter.map((rest) => (rest.length ? `${name}[${rest.join("-")}]` : name))]) {
        const endings = [`::${candidate}`, `/${candidate}`];
        const fits = (each) => each === candidate || endings.some((ending) => each.endsWith(ending));
        const found = related.filter((test) => fits(test.id) || (!parameters && fits(test.id.split("[", 1)[0])));
        if (found.length) return new Set(found);
      }
    }
    return null;
  }
}
