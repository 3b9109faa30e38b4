// The filter controls of all views. They write to the URL hash, and are always set from it.

// The filters that carry over between views. The others apply only to the overview.
const SHARED_FILTERS = ["where", "agent", "from", "to"];
// Each of these selects the rows that have NAME=VALUE among their `facets`; see results/rows.py.
const FACET_TITLES = new Map([
  ["agent", "agent"], ["skill", "used"], ["skill-listed", "listed"], ["skill-refused", "refused"],
  ["agent-enabled", "had"], ["agent-activated", "used"], ["agent-uncertain", "may have used"],
  ["rules", "rules"], ["violated", "violated"], ["violation", "violated"], ["passed", "passed"], ["unknown", "unknown:"],
  ["unknown-reason", "unknown:"], ["score", "has the score"], ["cost", "cost"], ["notes", "notes"],
]);
const FILTERS = [...new Set(["q", "protocol", "outcome", "not-applicable", ...SHARED_FILTERS, ...FACET_TITLES.keys()])];
const PRESET_DAY_COUNTS = [1, 7, 30, 90];
const DEBOUNCE_MS = 200;

let debounceTimer = null;

// A date input reports the year 2026 as 0002, 0020 and 0202 while it is typed.
const isIncompleteDate = (input) => input.validity.badInput || input.value.startsWith("0");

function bindFilterEvents() {
  const form = byId("filters");
  form.addEventListener("input", ({ target }) => {
    if (target.matches("select")) return applySelectedOption(target);
    clearTimeout(debounceTimer);
    const { view } = parseLocation();
    debounceTimer = setTimeout(() => {
      debounceTimer = null;
      if (parseLocation().view === view) applyTypedFilters();
    }, DEBOUNCE_MS);
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  byId("columns").addEventListener("submit", (event) => {
    event.preventDefault();
    const { value } = event.target.elements.column;
    if (value) navigate({ column: [...new Set([...parseLocation().params.getAll("column"), value])] });
  });
  byId("to-table").onclick = () => byId("table-title").focus();
  byId("toggle-filters").onclick = ({ target }) => (target.ariaExpanded = form.classList.toggle("expanded"));
  byId("export").onclick = exportSessions;
}

function applySelectedOption({ name, value }) {
  const changes = name === "outcome" ? JSON.parse(value || '{"outcome": null}')
    : name === "protocol" ? { protocol: value, outcome: null }
    : name === "where" ? { where: value && addLabel(parseLocation().params, value) }
    : { [name]: value };
  navigate({ ...changes, page: null });
}

function applyTypedFilters() {
  const { q, from, to } = byId("filters").elements;
  const { view, params } = parseLocation();
  const getValue = (input) => (input !== q && isIncompleteDate(input) ? params.get(input.name) ?? "" : input.value);
  const isReversed = getValue(to) !== "" && getValue(from) > getValue(to);
  byId("date-error").hidden = !isReversed;
  const changed = [view === "overview" && q, ...(isReversed ? [] : [from, to])]
    .filter((input) => input && getValue(input) !== (params.get(input.name) ?? ""));
  if (!changed.length) return;
  // Typing adds one history entry, not one per keystroke.
  const push = changed.some(({ name, value }) => !params.get(name) || !value);
  navigate({ ...Object.fromEntries(changed.map(({ name, value }) => [name, value])), page: null }, { push });
}

const hasSameKey = (one, other) => one.split("=")[0] === other.split("=")[0];
const addLabel = (params, label) => [...params.getAll("where").filter((item) => !hasSameKey(item, label)), label];
const renderOption = (value, text) => el("option", { value }, text);
const renderOptionGroup = (label, options) => options.length > 0 && el("optgroup", { label }, options);
const renderLabelOptions = (labels) => labels.map(({ key, values }) => renderOptionGroup(key, values.map((label) => renderOption(label, label))));
const encodeOutcome = (protocol, outcome) => JSON.stringify({ protocol, outcome });

const renderMetricOptions = ({ name, metrics }) => metrics
  .map((metric) => [getMetricTitle(metric.name), metric.name]).sort(([a], [b]) => a.localeCompare(b))
  .map(([title, metric]) => renderOption(`${name}/${metric}`, title === metric ? title : `${title} (${metric})`));

// Replaces the options only if they changed, so that an open dropdown stays open.
function setOptions(select, options, value = select.value, text = value) {
  const updated = el("select", {}, options);
  if (![...updated.options].some((item) => item.value === value)) updated.append(renderOption(value, text));
  if (updated.innerHTML !== select.innerHTML) select.replaceChildren(...updated.childNodes);
  if (select.value !== value) select.value = value;
}

// `legend` is given only by the overview. `now` is the end of the presets' periods.
function showFilters({ legend = [], labels, now }, params) {
  const { elements } = byId("filters");
  const [protocol, outcome] = [params.get("protocol") ?? "", params.get("outcome")];
  const renderAnyOption = () => renderOption("", "any");
  const selectedLegends = legend.filter(({ name }) => name === (protocol || name));
  const isEditingDates = document.activeElement.matches("[type=date]") &&
    (isIncompleteDate(document.activeElement) || !byId("date-error").hidden);
  if (!isEditingDates) byId("date-error").hidden = true;
  for (const name of ["q", "notes", ...(isEditingDates ? [] : ["from", "to"])]) {
    const value = params.get(name) ?? "";
    if (debounceTimer === null && elements[name].value !== value) elements[name].value = value;
  }
  setOptions(elements.protocol, [renderAnyOption(), legend.map(({ name }) => renderOption(name, name.toUpperCase()))], protocol);
  setOptions(elements.outcome, [renderAnyOption(), selectedLegends.map(({ name, stages }) => renderOptionGroup(name.toUpperCase(),
    stages.map(({ key, title, depth }) => renderOption(encodeOutcome(name, key), "\u2002".repeat(Math.max(depth - 1, 0)) + title))))],
  outcome ? encodeOutcome(protocol, outcome) : "", outcome);
  for (const select of [elements.protocol, elements.outcome]) select.parentNode.hidden = !legend.length;
  setOptions(elements.where, [renderAnyOption(), renderLabelOptions(labels)], params.getAll("where").at(-1) ?? "");
  setOptions(byId("columns").elements.column,
    [renderOption("", "Choose a metric"), legend.map((entry) => renderOptionGroup(entry.name.toUpperCase(), renderMetricOptions(entry)))]);
  byId("columns").hidden = !legend.some(({ metrics }) => metrics.length);
  replaceContent(byId("presets"), now !== null && renderPresets(now, params));
  replaceContent(byId("chosen"), renderActiveFilters(legend, params));
}

// A preset has no last day, so that it keeps showing new sessions.
function renderPresets(now, params) {
  const presets = PRESET_DAY_COUNTS.map((dayCount) => [
    dayCount > 1 ? `${dayCount} days` : source.live ? "Today" : "Last day", formatDay(now - 1 - (dayCount - 1) * DAY)]);
  return [...presets, ["All", ""]].map(([title, from], index) => el("a", {
    id: `preset-${index}`, href: buildUpdatedHash({ from, to: null, page: null }), title: from && `Since ${from} (UTC)`,
    "aria-current": !params.get("to") && (params.get("from") ?? "") === from,
  }, title));
}

// Renders each active filter as a link that removes it.
function renderActiveFilters(legend, params) {
  const stages = legend.filter(({ name }) => name === (params.get("protocol") || name)).flatMap((item) => item.stages);
  const describeFilter = (name, value) => ({
    q: `“${value}”`,
    protocol: value.toUpperCase(),
    outcome: stages.find(({ key }) => key === value)?.title ?? value,
    where: value,
    "not-applicable": `not applicable: ${value}`,
    notes: { broken: "with failures", warned: "with warnings" }[value] ?? value,
  })[name] ?? `${FACET_TITLES.get(name) ?? name} ${value}`;
  const names = parseLocation().view === "overview" ? FILTERS : SHARED_FILTERS;
  const chips = [...params].filter(([name, value]) => value && names.includes(name)).map(([name, value], index) => {
    const rest = { [name]: params.getAll(name).filter((item) => item !== value), page: null };
    const href = buildUpdatedHash(name === "protocol" ? { ...rest, outcome: null } : rest);
    return el("a", { id: `lift-${index}`, class: "chip", href, "aria-label": `Remove the filter ${describeFilter(name, value)}` },
      describeFilter(name, value), " ×");
  });
  const cleared = Object.fromEntries([...FILTERS, "page"].map((name) => [name, null]));
  return chips.length > 0 && el("p", { class: "actions" }, chips, el("a", { id: "clear", href: buildUpdatedHash(cleared) }, "Clear filters"));
}

// The URL parameters with which each view was last shown.
const paramsByView = new Map();

// Returns the hash of `view` as it was last shown, with the current shared filters. An exported file
// can filter only the overview, so there nothing carries over.
function buildViewHash(view) {
  const current = parseLocation();
  const params = new URLSearchParams(view === current.view ? current.params : paramsByView.get(view));
  if (source.live && current.view !== "session") {
    const previousQuery = SHARED_FILTERS.map((name) => params.getAll(name)).join("&");
    for (const name of SHARED_FILTERS) {
      params.delete(name);
      for (const value of current.params.getAll(name)) params.append(name, value);
    }
    if (previousQuery !== SHARED_FILTERS.map((name) => params.getAll(name)).join("&")) params.delete("page");
  }
  return buildHash(view === "overview" ? "" : view, params);
}

// Renders a link to the table of the current sessions that also match `filters`.
function renderSessionsLink(filters, children, className = false) {
  const { view, params: current } = parseLocation();
  const params = new URLSearchParams([...current].filter(([name]) => (view === "overview" ? name !== "page" : SHARED_FILTERS.includes(name))));
  for (const [name, value] of Object.entries(filters)) {
    const values = name === "where" ? addLabel(params, value)
      // Values of `agent` are alternatives, and those of any other facet must all match.
      : FACET_TITLES.has(name) && name !== "agent" ? [...new Set([...params.getAll(name), value])] : [value];
    params.delete(name);
    for (const item of values) params.append(name, item);
  }
  const href = buildHash("", params);
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    if (href !== location.hash) history.pushState(null, "", href);
    renderRoute().then(showTableStart);
  };
  return el("a", { href, class: className, onclick }, children);
}
