// The session table. Sorting, pagination and added columns are stored in the URL hash.

const formatIfKnown = (value, format) => (value === null ? el("span", { class: "muted" }, "unknown") : format(value));
const COLUMNS = [
  { key: "id", title: "Session", kind: "name", cell: renderSessionLink },
  { key: "time", title: "Began (UTC)", kind: "nowrap", cell: (row) => formatIfKnown(row.time, formatTime) },
  { title: "Verdict", kind: "verdicts", cell: renderSummaryCell },
  { key: "tokens", title: "Tokens", kind: "number", cell: (row) => formatIfKnown(row.tokens, formatInteger) },
  { key: "dollars", title: "Cost", kind: "number", cell: renderCostCell },
  { key: "seconds", title: "Time", kind: "number", cell: (row) => formatIfKnown(row.seconds, formatDuration) },
];
const TONE_MARKS = { good: "✓", bad: "✗", warn: "?", muted: "–", "": "•" };

const USAGE_COLUMN = { title: "Agents and skills", kind: "verdicts", cell: renderUsageCell };
const MAX_LINKS_PER_CELL = 5;

// Returns the protocol and the name of the rule with `key`.
const splitRuleKey = (key) => key.match(/^(.*)\/(.*)$/s)?.slice(1) ?? ["", key];

// In a table that is filtered by a rule, the link opens that rule in the session.
function renderSessionLink({ id }) {
  const { params } = parseLocation();
  const rule = params.getAll("violated").at(-1) ?? params.getAll("unknown").at(-1);
  return el("a", { id: `open-${id}`, href: rule ? buildRuleHash(id, ...splitRuleKey(rule)) : buildSessionHash(id) }, id);
}

function renderCostCell({ dollars, dollarsLowerBound }) {
  return dollarsLowerBound === null ? formatIfKnown(dollars, formatUsd)
    : el("span", { title: "Some calls have no price" }, `≥ ${formatUsd(dollarsLowerBound)}`);
}

function renderLinkList(values, renderLink) {
  return [values.slice(0, MAX_LINKS_PER_CELL).map((value, index) => [index > 0 && ", ", renderLink(value)]),
    values.length > MAX_LINKS_PER_CELL && ` and ${values.length - MAX_LINKS_PER_CELL} more`];
}

function renderUsageCell(row) {
  const renderFacetLinks = (name) => renderLinkList(getFacetValues(row, name), (value) => renderSessionsLink({ [name]: value }, value));
  return [
    el("div", {}, renderFacetLinks("agent"),
      getFacetValues(row, "skill").length > 0 && [el("span", { class: "muted" }, " used "), renderFacetLinks("skill")]),
    renderRowNotes(row),
  ];
}

const renderRowNotes = (row) => [
  row.hasFailures && el("div", { class: "bad" }, "⚠ a metric, evaluator or detector failed"),
  (row.hasWarnings || row.stale) && el("div", { class: "warn" }, row.stale ? "⚠ stale" : "⚠ has warnings"),
];

function renderSummaryCell(row) {
  const violatedRules = getFacetValues(row, "violated").map(splitRuleKey);
  return [
    row.verdicts.map((line, index) => {
      const run = row.runs[index];
      const rules = violatedRules.filter(([protocol]) => protocol === run?.name);
      const tone = rules.length ? "bad" : run?.tone ?? "muted";
      return el("div", { class: `marked${tone === "muted" ? " muted" : ""}` },
        el("span", { class: tone, "aria-hidden": true }, TONE_MARKS[tone]),
        el("span", {}, line, rules.length > 0 && [" ", el("a", { class: "nowrap", href: buildRuleHash(row.id, ...rules[0]) }, "Show why")]));
    }),
    renderRowNotes(row),
  ];
}

// Scrolls to the top of the table, and focuses its first row.
function showTableStart() {
  if (byId("overview").hidden) return;
  byId("table-title").scrollIntoView();
  (document.querySelector("#table td a") ?? byId("table-title")).focus({ preventScroll: true });
}

// Returns the sort order that has the worst value of the column `key` first.
function getWorstFirstSort(key, legend) {
  const [protocol, name] = splitColumn(key, legend);
  const better = legend.find((entry) => entry.name === protocol)?.metrics.find((entry) => entry.name === name)?.better;
  return key === "id" || key.startsWith(SCORE_PREFIX) || better === "higher" ? key : `-${key}`;
}

function buildScoreColumn(key) {
  const title = key.slice(SCORE_PREFIX.length);
  return { key, title, kind: "number added", cell: (row) => formatIfKnown(getMeasureValue(row, key), formatQuantity) };
}

function buildMetricColumn(key, legend) {
  const [protocol, name] = splitColumn(key, legend);
  const unit = legend.find((entry) => entry.name === protocol)?.metrics.find((entry) => entry.name === name)?.unit;
  const cell = (row) => {
    const run = findRun(row, protocol);
    if (run?.failed.includes(name)) return el("span", { class: "bad" }, "failed");
    const value = getMetricValue(run, name);
    return value === null ? el("span", { class: "muted", title: "Not scored in this session" }, "–") : formatQuantity(value, unit);
  };
  return { key, title: getMetricTitle(name ?? key), label: renderMetricLabel(name ?? key), kind: "number added", cell };
}

function renderSessionTable({ rows, legend, matched, page }, params) {
  if (!rows.length) return renderMuted("No session matches the filters.");
  const sort = params.get("sort") || "-time";
  const sortedBy = sort.replace(/^-/, "");
  // The sort column is always visible.
  const added = [...new Set([...params.getAll("column"), sortedBy])].filter((key) => !COLUMNS.some((item) => item.key === key));
  const columns = [
    ...COLUMNS.map((column) => (column.key || legend.length ? column : USAGE_COLUMN)),
    ...added.map((key) => (key.startsWith(SCORE_PREFIX) ? buildScoreColumn(key) : buildMetricColumn(key, legend))),
  ];

  const renderHeading = ({ key, title, label = title, kind }) => {
    if (!key) return el("th", { scope: "col", class: kind }, title);
    const direction = key === sortedBy && (sort === key ? "ascending" : "descending");
    const next = !direction ? getWorstFirstSort(key, legend) : direction === "descending" ? key : `-${key}`;
    const removal = { column: added.filter((item) => item !== key), ...(direction && { sort: null, page: null }) };
    return el("th", { scope: "col", class: kind, "aria-sort": direction },
      el("button", { id: `sort-${key}`, type: "button", onclick: () => navigate({ sort: next, column: added, page: null }) }, label),
      added.includes(key) &&
        el("a", { id: `drop-${key}`, class: "drop", href: buildUpdatedHash(removal), "aria-label": `Remove the column ${title}` }, "×"));
  };
  const first = (page - 1) * PAGE_SIZE;
  const renderPageButton = (label, to, isEnabled) => el("button", {
    id: `page-${label}`, type: "button", "aria-disabled": !isEnabled,
    onclick: () => isEnabled && navigate({ page: to > 1 ? to : null }).then(showTableStart),
  }, label);
  return [
    renderTable(columns.map(renderHeading), rows.map((row) => columns.map(({ title, kind, cell }) =>
      el("td", { class: kind, "data-title": title }, cell(row)))), "listing"),
    matched > PAGE_SIZE && el("div", { class: "pager" },
      renderPageButton("Previous", page - 1, page > 1),
      `${formatInteger(first + 1)} to ${formatInteger(first + rows.length)} of ${formatInteger(matched)}`,
      renderPageButton("Next", page + 1, first + PAGE_SIZE < matched)),
  ];
}
