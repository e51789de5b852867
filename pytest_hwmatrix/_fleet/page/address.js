// The page's whole state is in its address, so that a link, a reload, Back and Forward all give the same view.

const FIELDS = ["q", "show", "backend", "runner", "outcome", "rows", "columns", "file", "test"];

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(FIELDS.map((name) => [name, given.get(name) || ""]));
}

// Put a state into the address: as a new step in the history, or with `replace` in place of the last one.
function writeAddress(state, { replace }) {
  const given = FIELDS.filter((name) => state[name]).map((name) => [name, state[name]]);
  const hash = new URLSearchParams(given).toString();
  if (hash === location.hash.slice(1)) return;
  if (replace) history.replaceState(null, "", `#${hash}`);
  else history.pushState(null, "", `#${hash}`);
}
