// The page's whole state is in its address, so that a link, a reload, Back and Forward all give the same view.

const FIELDS = ["q", "show", "backend", "runner", "outcome", "rows", "columns", "file", "test"];

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(FIELDS.map((name) => [name, given.get(name) || ""]));
}

function writeAddress(state, { replace }) {
  const hash = new URLSearchParams(FIELDS.filter((name) => state[name]).map((name) => [name, state[name]])).toString();
  if (hash !== location.hash.slice(1)) history[replace ? "replaceState" : "pushState"](null, "", `#${hash}`);
}
