// Which tests the search and the filters select.

// Each word of a search is a bit in an integer.
const MOST_WORDS = 30;
// This stands in place of the bits of a result that the filters leave out.
const UNWANTED = -1;

// The words of a search. Its methods return the words that they find, as bits.
class Words {
  constructor(query, backends) {
    this.words = (query.toLowerCase().match(/\S+/g) || []).slice(0, MOST_WORDS);
    this.all = (1 << this.words.length) - 1;
    this.backendNames = this.words.filter((word) => backends.has(word));
    // The name of a backend or an outcome means just that, and is not looked for in "input" or in a message.
    this.isFreeText = this.words.map((word) => !backends.has(word) && !Object.hasOwn(OUTCOMES, word));
  }

  where(holds) {
    return this.words.reduce((bits, word, position) => (holds(word, position) ? bits | (1 << position) : bits), 0);
  }

  inText(text) {
    return this.where((word, position) => this.isFreeText[position] && text.includes(word));
  }

  among(names) {
    return this.where((word) => names.includes(word));
  }

  ofLane(lane) {
    const description = [lane.backend, lane.runner, lane.arch].join(" ").toLowerCase();
    return this.among(description.split(/[\s()/]+/));
  }

  // Find the backends that are whole words of an id, since a plain test may have its device in its name.
  backendsInId(id) {
    // Few ids pass this test, and it is much quicker than splitting them.
    if (!this.backendNames.some((name) => id.includes(name))) return 0;
    const parts = id.split(/[^a-z0-9]+/);
    return this.among(this.backendNames.filter((name) => parts.includes(name)));
  }
}

// Return the tests that a state selects.
// What the id does not hold of a search, one result has to: "npu failed" is a failure on npu.
function selectTests(report, state) {
  const pasted = pastedTests(report, state.q);
  const words = new Words(pasted ? "" : state.q, report.backends);
  const laneNumbers = report.lanesFor(state);
  const hasPlainLane = laneNumbers.some((number) => report.lanes[number].is_plain);
  const laneBits = report.lanes.map((lane) => words.ofLane(lane));
  const resultBits = Int32Array.from(report.results, (result) => (
    isWanted(result, state) ? words.inText(result.text) | words.among(result.words) : UNWANTED
  ));
  return report.tests.filter((test) => {
    if (state.file && test.file !== state.file) return false;
    if (state.show && state.show !== "failed" && !test.remarks[state.show]) return false;
    if (pasted && !pasted.has(test)) return false;
    const inId = words.inText(test.text);
    const backendsInId = hasPlainLane ? words.backendsInId(test.text) : 0;
    return laneNumbers.some((number) => {
      const inResult = resultBits[test.row[number]];
      if (inResult === UNWANTED) return false;
      let matched = inId | inResult | laneBits[number];
      if (backendsInId && report.lanes[number].is_plain) matched |= backendsInId;
      return matched === words.all;
    });
  });
}

function isWanted(result, state) {
  if (!result) return false;
  if (state.outcome && result.outcome !== state.outcome) return false;
  return state.show !== "failed" || result.look === "bad";
}

// Return the set of tests that an id from pytest, or a line of its output, stands for. It is null for other searches.
function pastedTests(report, query) {
  if (!/::|\[.*\]/.test(query)) return null;
  // pytest writes "FAILED id - message" in its summary, and "id PASSED [ 50%]" as it goes.
  const line = query.trim().replace(/^[A-Z]+ /, "");
  const beforeMessage = line.split(" - ", 1)[0];
  const beforeOutcome = line.replace(/ [A-Z]+\b.*/, "");
  for (const id of new Set([line, beforeMessage, beforeOutcome])) {
    const tests = testsWithId(report, id);
    if (tests.length) return new Set(tests);
  }
  return null;
}

// Find the tests with that id, or with one that ends so. An id without parameters stands for all of them.
function testsWithId(report, id) {
  const [, name = id, parameters] = id.match(/^([^[]*)\[(.*)\]$/) || [];
  const related = report.tests.filter((test) => test.id.includes(name));
  for (const candidate of [id, ...withoutOneParameter(name, parameters)]) {
    const endings = [`::${candidate}`, `/${candidate}`];
    const fits = (text) => text === candidate || endings.some((ending) => text.endsWith(ending));
    const tests = related.filter((test) => fits(test.id) || (!parameters && fits(test.id.split("[", 1)[0])));
    if (tests.length) return tests;
  }
  return [];
}

// List the id without each of its parameters in turn. Our ids leave out the backend, which may be any of them.
function withoutOneParameter(name, parameters) {
  const pieces = parameters?.split("-") || [];
  return pieces.map((_, leftOut) => {
    const rest = pieces.filter((_, position) => position !== leftOut);
    return rest.length ? `${name}[${rest.join("-")}]` : name;
  });
}
