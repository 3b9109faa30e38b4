// The router, which renders the view that the URL hash selects.

// Each view fetches its data and returns a render function. Only the latest request is rendered.
const VIEWS = new Map([
  ["overview", loadOverviewView],
  ["rules", loadReportView],
  ["compare", loadCompareView],
  ["skills", loadReportView],
  ["session", async (route) => {
    const session = await source.session(route.id);
    const nodes = await renderSession(session, route);
    return () => replaceContent(byId("session"), nodes);
  }],
]);
const LOADING_DELAY_MS = 300;
const POLL_INTERVAL_MS = 3000;
const POLL_TIMEOUT_MS = 8000;

// The ids of the latest view request, and of the latest one that was rendered.
let latestRequestId = 0;
let renderedRequestId = 0;
// Browsers limit concurrent connections, so leaving a view aborts its pending request.
let abortController = new AbortController();
let currentViewKey = null;
// The focus and scroll position of each view, restored when the user returns.
const savedViewStates = new Map();

async function renderRoute() {
  const requestId = ++latestRequestId;
  const route = parseLocation();
  abortController.abort();
  abortController = new AbortController();
  const loadingTimer = setTimeout(() => requestId === latestRequestId && showLoading(true), LOADING_DELAY_MS);
  let section = route.view;
  let draw;
  try {
    draw = await (VIEWS.get(route.view) ?? rejectUnknownView)(route, abortController.signal);
  } catch (error) {
    section = "problem";
    draw = () => replaceContent(byId("problem"), renderError(error));
  }
  clearTimeout(loadingTimer);
  if (requestId !== latestRequestId) return;
  renderedRequestId = requestId;
  showLoading(false);
  showNotice(null);
  showView(route, section, draw);
}

function showView(route, section, draw) {
  const viewKey = `${section}/${route.id ?? ""}`;
  const before = { focus: document.activeElement.id, scroll: scrollY };
  const [viewChanged, isFirstView] = [viewKey !== currentViewKey, currentViewKey === null];
  savedViewStates.set(currentViewKey, before);
  currentViewKey = viewKey;
  for (const element of document.querySelectorAll("main > section")) element.hidden = element.id !== section;
  updateNavigation(route, section);
  draw();

  // Rendering replaces the focused element, so restore the focus by id.
  const { focus, scroll } = (viewChanged ? section === "overview" && savedViewStates.get(viewKey) : before) || { scroll: 0 };
  const focusTarget = focus && byId(focus);
  if (focusTarget && (!viewChanged || focusTarget.matches("main :not([hidden], [hidden] *)"))) focusTarget.focus({ preventScroll: true });
  else if (viewChanged ? !isFirstView || section === "session" : focus) {
    document.querySelector("main h1:not([hidden], [hidden] *)")?.focus({ preventScroll: true });
  }
  scrollTo(0, scroll);
}

// Shows `text` above the view, with a button that calls `action`. Null hides the notice.
function showNotice(text, buttonTitle, action) {
  const notice = byId("notice");
  notice.hidden = text === null;
  if (text === null || notice.firstChild?.textContent === text) return;
  replaceContent(notice, el("span", {}, text), " ", action && el("button", { type: "button", onclick: () => action() }, buttonTitle));
}

const isInteracting = () => Boolean(debounceTimer !== null || !getSelection().isCollapsed ||
  document.querySelector("#table a:hover, #overview details[open]:not(#monitors *), #protocols .chart:hover") ||
  (CSS.supports("selector(:open)") && document.querySelector("select:open")));

// Refreshes the overview. Shows a notice if that would interrupt the user, and in views that are slow to compute.
async function checkForChanges() {
  const [requestId, hash, route] = [latestRequestId, location.hash, parseLocation()];
  const isRendered = renderedRequestId === requestId && !byId("toolbar").hidden;
  const isOverview = isRendered && route.view === "overview";
  const signal = AbortSignal.timeout(POLL_TIMEOUT_MS);
  const response = await (isOverview ? source.overview(route.params, signal) : source.status(signal));
  if (requestId !== latestRequestId || hash !== location.hash) return;
  let hasChanged = false;
  if (isOverview) {
    refreshMonitors();
    if (!isInteracting() && JSON.stringify(response) !== JSON.stringify(renderedTotals)) {
      showView(route, "overview", () => drawOverview(response, route.params));
    }
    hasChanged = response.version !== renderedTotals.version || response.total !== renderedTotals.total;
  } else if (isRendered) {
    hasChanged = (renderedVersion ??= response.version) !== response.version;
  }
  if (response.error) showNotice(`What is shown may be out of date: ${response.error}`);
  else showNotice(hasChanged ? "The sessions have changed, so these numbers are out of date." : null, "Update", renderRoute);
}

async function pollServer() {
  for (;;) {
    await new Promise((resume) => setTimeout(resume, renderedTotals?.reading ? POLL_INTERVAL_MS / 4 : POLL_INTERVAL_MS));
    if (document.hidden) continue;
    await checkForChanges().catch((error) => (error.status === 401
      ? showNotice("Your sign-in has expired.", "Sign in", () => location.reload())
      : showNotice(`What is shown may be out of date. ${error.message}`)));
  }
}

function showLoading(loading) {
  byId("loading").hidden = !loading;
  document.querySelector("main").ariaBusy = loading;
}

function updateNavigation(route, section) {
  const tab = byId(`to-${route.view === "session" ? "overview" : route.view}`);
  const hasToolbar = section === route.view && section !== "session";
  if (hasToolbar) paramsByView.set(section, route.params);
  for (const link of document.querySelectorAll("header nav a")) {
    link.ariaCurrent = link === tab ? "page" : null;
    if (hasToolbar) link.setAttribute("href", buildViewHash(link.id.slice("to-".length)));
  }
  const isOverview = section === "overview";
  const hasFilters = hasToolbar && (isOverview || source.live);
  byId("toolbar").hidden = !hasToolbar;
  for (const id of ["presets", "toggle-filters", "filters", "chosen"]) byId(id).hidden = !hasFilters;
  for (const element of document.querySelectorAll("#count, .overview-only")) element.hidden = !isOverview;
  Object.assign(byId("view-title"), { hidden: isOverview, textContent: tab?.textContent });
  document.title = `${route.id ?? tab?.textContent ?? "Not found"} · Protocol report`;
}

function rejectUnknownView({ view }) {
  throw new Error(/^\d+$/.test(view)
    ? "This link names a session by its row in an earlier report, so it cannot tell which was meant. Find the session by its id."
    : "The page has no view at this address.");
}

function renderError(error) {
  return el("div", { class: "card" },
    el("h1", { tabindex: -1 }, "This cannot be shown"),
    el("p", { role: "alert" }, error.message),
    el("p", { class: "actions" }, el("a", { href: "#/" }, "All sessions"),
      source.live && el("button", { id: "retry", type: "button", onclick: () => renderRoute() }, "Try again")));
}

// Reads `key`, after writing `value` if given. Browsers may deny storage to a file or a frame; the
// setting then lasts until the next page load.
function accessStorage(kind, key, value) {
  try {
    if (value !== undefined) window[kind].setItem(key, value);
    return window[kind].getItem(key);
  } catch {
    return null;
  }
}

function applyTheme(theme) {
  const other = theme === "dark" ? "light" : "dark";
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = other === "dark" ? "Dark theme" : "Light theme";
  byId("theme").onclick = () => {
    accessStorage("localStorage", "protocol-report-theme", other);
    applyTheme(other);
    // Charts do not follow CSS variables, so render them again.
    if (document.querySelector("main > section:not([hidden]) .chart")) renderRoute();
  };
}

applyTheme(accessStorage("localStorage", "protocol-report-theme") ??
  (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"));
history.scrollRestoration = "manual";
bindFilterEvents();
// An exported file with one session opens that session.
if (!source.live && !location.hash) {
  const { total, rows } = await source.overview(new URLSearchParams());
  if (total === 1) history.replaceState(null, "", buildSessionHash(rows[0].id));
}
addEventListener("popstate", () => renderRoute());
if (source.live) pollServer();
await renderRoute();
