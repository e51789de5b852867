"use strict";
// The report's data: its tests, its lanes, and each test's results in them.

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
const OUTCOME_NAMES = Object.keys(OUTCOMES);

// Add to a result what the page needs to draw it, to sort it and to search it.
function prepareResult(result) {
  return {
    ...result,
    ...OUTCOMES[result.outcome],
    label: result.outcome + (result.shared_device ? " (shared device)" : ""),
    rank: OUTCOME_NAMES.indexOf(result.outcome),
    text: [result.message, result.where].join(" ").toLowerCase(),
    words: result.outcome === "error" ? ["error", "failed"] : [result.outcome],
  };
}

// A lane is one runner's results on one backend. A test's row has a result's number for each lane, or 0 for none.
class Report {
  constructor(data) {
    this.lanes = data.lanes;
    this.backends = new Set(data.backends);
    this.results = data.results.map((result) => result && prepareResult(result));
    const rowFails = data.rows.map((row) => row.some((number) => this.results[number]?.look === "bad"));
    const tests = data.tests.map(([id, rowNumber, remarks = {}]) => ({
      id,
      remarks,
      row: data.rows[rowNumber],
      fails: rowFails[rowNumber],
      file: id.split("::", 1)[0],
      text: id.toLowerCase(),
    }));
    this.tests = [...tests.filter((test) => test.fails), ...tests.filter((test) => !test.fails)];
  }

  // Return the numbers of the lanes that the filters leave.
  lanesFor({ backend, runner }) {
    const fits = (lane) => (!backend || lane.backend === backend) && (!runner || lane.runner === runner);
    return [...this.lanes.keys()].filter((number) => fits(this.lanes[number]));
  }

  // Return a test's results in those lanes, each with its lane, the worst first.
  resultsOf(test, laneNumbers) {
    const placed = laneNumbers
      .filter((number) => test.row[number])
      .map((number) => ({ result: this.results[test.row[number]], lane: this.lanes[number] }));
    return placed.sort(({ result: one }, { result: other }) => (
      one.rank - other.rank || one.label.length - other.label.length
    ));
  }

  // Count the tests by their worst outcome in those lanes. It leaves out the outcomes that no test has.
  countOutcomes(tests, laneNumbers) {
    const counts = OUTCOME_NAMES.map((outcome) => ({ outcome, count: 0 }));
    for (const test of tests) {
      let worst = counts.length;
      for (const number of laneNumbers) {
        const result = this.results[test.row[number]];
        if (result && result.rank < worst) worst = result.rank;
      }
      if (worst < counts.length) counts[worst].count++;
    }
    return counts.filter(({ count }) => count);
  }
}
