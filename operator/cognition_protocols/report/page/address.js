// The URL hash stores all view state, so reloading, Back and shared links restore the view.
//
//   #/?protocol=release&outcome=stopped&sort=-tokens      #/compare?by=model
//   #/sessions/ID?anything=the-view-wants                #/skills

function parseLocation() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const params = new URLSearchParams(query);
  if (!path.startsWith("sessions/")) return { view: path || "overview", params };
  // Unlike decodeURIComponent, this accepts a literal "%".
  const id = new URLSearchParams(`id=${path.slice("sessions/".length).replace(/[+&]/g, encodeURIComponent)}`);
  return { view: "session", id: id.get("id"), params };
}

function buildHash(path, params = {}) {
  const query = new URLSearchParams(params).toString().replaceAll("%2F", "/");
  return `#/${path}${query && `?${query}`}`;
}

const buildSessionHash = (id, params) => buildHash(`sessions/${encodeURIComponent(id.toWellFormed())}`, params);
// Opens a rule in a session: its first violation (in `group`, if given), or why its status is unknown.
const buildRuleHash = (id, protocol, rule, group) => buildSessionHash(id, { protocol, rule, ...group });

// Returns the current hash with `changes` applied. An array repeats a parameter; null or "" removes it.
function buildUpdatedHash(changes) {
  const { params } = parseLocation();
  for (const [name, values] of Object.entries(changes)) {
    params.delete(name);
    for (const value of [values].flat()) if (value !== null && value !== "") params.append(name, value);
  }
  return buildHash(location.hash.match(/^#?\/?([^?]*)/)[1], params);
}

// Saves `changes` in the hash without rendering the view again.
function saveParams(changes, { push = false } = {}) {
  history[push ? "pushState" : "replaceState"](null, "", buildUpdatedHash(changes));
}

// Applies `changes` to the hash, and renders the resulting route.
function navigate(changes, { push = true } = {}) {
  if (buildUpdatedHash(changes) !== location.hash) saveParams(changes, { push });
  return renderRoute();
}

// Returns the hash of the last overview, including its filters.
const getOverviewHash = () => byId("to-overview").getAttribute("href");
