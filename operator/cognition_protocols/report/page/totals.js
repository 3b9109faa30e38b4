// Computes the overview of an exported file. The server does the same in results/overview.py and
// results/aggregates.py, and a test checks that both agree.

const HOUR = 3600e3;
const DAY = 24 * HOUR;
const PAGE_SIZE = 25;
const MAX_AGENTS = 50;
const MAX_LABEL_VALUES = 50;
const BINS = 16;
const SCORE_PREFIX = "score.";
const MAX_BUCKETS = 90;
const MAX_FACET_VALUES = 5;
const COUNTED_FACETS = ["cost", "notes", "rules", "skill", "violated"];

const compareValues = (a, b) => (a < b ? -1 : Number(a > b));
const sortNumbers = (values) => Float64Array.from(values).sort();
const computeMean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const findRun = (row, protocol) => row.runs.find((run) => run.name === protocol);
const getMetricValue = (run, metric) => (run && Object.hasOwn(run.values, metric) ? run.values[metric] : null);
const getStageOutcomes = (legend, stage) => legend.stages.find((entry) => entry.key === stage)?.counts ?? [];
const isInStage = (run, legend, stage) => (stage === "enabled" ? run.enabled : getStageOutcomes(legend, stage).includes(run.outcome));
const getFacetValues = (row, name) => row.facets.filter((facet) => facet.startsWith(`${name}=`)).map((facet) => facet.slice(name.length + 1));
const getTimes = (rows) => sortNumbers(rows.map((row) => row.time).filter((time) => time !== null));
const getDayEnd = (time) => (Math.floor(time / DAY) + 1) * DAY;

function getMeasureValue(row, name) {
  if (!name.startsWith(SCORE_PREFIX)) return name === "sessions" ? 1 : row[name];
  const score = name.slice(SCORE_PREFIX.length);
  return Object.hasOwn(row.scores, score) ? row.scores[score] : null;
}

function computeQuantile(sorted, share) {
  const index = (sorted.length - 1) * share;
  const below = sorted[Math.floor(index)];
  return below + (sorted[Math.ceil(index)] - below) * (index % 1);
}

// A file is a snapshot, so by default `now` is the end of the day of its newest session.
function computeTotals(rows, legend, params, now = getDayEnd(getTimes(rows).at(-1)) || null) {
  const findMatches = (...ignored) => rows.filter(buildRowFilter(legend, new URLSearchParams([...params].filter(([name]) => !ignored.includes(name)))));
  const [matched, ofAnyOutcome] = [findMatches(), findMatches("outcome")];
  const page = Math.max(1, Math.min(parseInt(params.get("page"), 10) || 1, Math.ceil(matched.length / PAGE_SIZE)));
  const selectedLegends = legend.filter(({ name }) => name === (params.get("protocol") || name));
  return {
    total: rows.length,
    matched: matched.length,
    now,
    stale: Object.fromEntries([...Map.groupBy(matched.flatMap((row) => row.staleProtocols), String)].map(([name, all]) => [name, all.length])),
    page,
    rows: sortRows(matched, legend, params).slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE),
    legend,
    labels: listLabels(rows),
    summary: summarizeSessions(matched, findMatches("from", "to"), getTimes(rows)[0], parseTimeRange(params), now),
    funnels: selectedLegends.map((entry) => computeFunnel(entry, ofAnyOutcome)).filter(({ count }) => count),
    protocols: selectedLegends.map((entry) => computeProtocolTotals(entry, matched, params.getAll("chart"))).filter(Boolean),
  };
}

function computeFunnel(legend, rows) {
  const runs = rows.map((row) => findRun(row, legend.name)).filter(Boolean);
  return { name: legend.name, count: runs.length, stages: legend.stages.map(({ key }) => runs.filter((run) => isInStage(run, legend, key)).length) };
}

// `ofAnyTime` are the rows that match every filter but the time range.
function summarizeSessions(matched, ofAnyTime, oldestTime, [since, until], now) {
  const times = getTimes(matched);
  const limit = Math.min(until ?? Infinity, now);
  let [period, trend, buckets] = [null, null, []];
  if (times.length) {
    const dayEnd = getDayEnd(times.at(-1));
    const [start, end] = since === null ? [dayEnd - 7 * DAY, Math.min(dayEnd, limit)] : [since, limit];
    const offset = Math.ceil((end - start) / DAY) * DAY;
    if (start < end) period = { start, end, offset, hasHistory: oldestTime < start - offset + DAY };
    const [firstTime, lastTime] = since === null ? [times[0], times.at(-1)] : [since, Math.max(times.at(-1), limit - 1)];
    const unit = lastTime - firstTime < 2 * DAY ? HOUR : DAY;
    trend = { start: Math.floor(firstTime / unit) * unit };
    trend.width = unit * Math.ceil((Math.floor((lastTime - trend.start) / unit) + 1) / MAX_BUCKETS);
    const getBucketIndex = (time) => Math.floor((time - trend.start) / trend.width);
    buckets = Array.from({ length: getBucketIndex(lastTime) + 1 }, () => []);
    for (const row of matched) if (row.time !== null) buckets[getBucketIndex(row.time)].push(row);
  }
  const [current, previous] = [0, period?.offset].map((shift) =>
    ofAnyTime.filter(({ time }) => period && time !== null && time >= period.start - shift && time < period.end - shift));
  const rankValues = (name) => [...Map.groupBy(matched.flatMap((row) => getFacetValues(row, name)), String)]
    .map(([value, all]) => [value, all.length]).sort((a, b) => b[1] - a[1] || compareValues(a[0], b[0])).slice(0, MAX_FACET_VALUES);
  const measures = ["sessions", "dollars", "rulesPassed", ...rankValues("score").map(([name]) => SCORE_PREFIX + name)].map((name) => {
    const sumKnown = (rows) => {
      const values = rows.map((row) => getMeasureValue(row, name)).filter((value) => value !== null);
      return [values.reduce((sum, value) => sum + value, 0), values.length];
    };
    return { name, total: sumKnown(matched), current: sumKnown(current), previous: sumKnown(previous), buckets: buckets.map(sumKnown) };
  });
  const facets = Object.fromEntries(COUNTED_FACETS.map((name) => [name, rankValues(name)]));
  facets.passed = facets.violated.map(([key]) => [key, matched.filter((row) => row.facets.includes(`passed=${key}`)).length]);
  return { period, trend, measures, facets };
}

// Returns the start of the first day and the end of the last. Either may be null.
function parseTimeRange(params) {
  const [from, to] = [parseDay(params, "from"), parseDay(params, "to")];
  if (from !== null && to !== null && from > to) throw new Error("the From date must not be after the To date");
  return [from, to === null ? null : to + DAY];
}

function parseDay(params, name) {
  const text = params.get(name);
  const time = text ? Date.parse(`${text}T00:00Z`) : null;
  if (text && (Number.isNaN(time) || !formatTime(time).startsWith(`${text} `))) {
    throw new Error(`${name} must be a date such as 2026-11-30`);
  }
  return time;
}

function buildRowFilter(legend, params) {
  const searchText = (params.get("q") ?? "").trim().toLowerCase();
  const [protocol, outcome, notApplicableRule] = ["protocol", "outcome", "not-applicable"].map((name) => params.get(name));
  const excludedFacets = notApplicableRule ? ["violated", "passed", "unknown"].map((status) => `${status}=${notApplicableRule}`) : [];
  const [since, until] = parseTimeRange(params);
  const matchesRun = (run) => (!protocol || run.name === protocol) &&
    (!outcome || isInStage(run, legend.find(({ name }) => name === run.name), outcome));
  const facets = [...params].filter(([name, value]) => value && name !== "agent" && FACET_TITLES.has(name)).map((pair) => pair.join("="));
  const agents = params.getAll("agent").filter(Boolean);
  // Of the values given for one key, any will do.
  const labelGroups = [...Map.groupBy(params.getAll("where"), (label) => label.split("=")[0]).values()];
  return (row) =>
    (!searchText || [row.id, ...row.agents, ...row.labels, ...row.verdicts].join("\n").toLowerCase().includes(searchText)) &&
    (!(protocol || outcome) || row.runs.some(matchesRun)) &&
    facets.every((facet) => row.facets.includes(facet)) &&
    !excludedFacets.some((facet) => row.facets.includes(facet)) &&
    (!agents.length || agents.some((agent) => row.agents.includes(agent))) &&
    labelGroups.every((labels) => labels.some((label) => row.labels.includes(label))) &&
    (since === null || (row.time !== null && row.time >= since)) &&
    (until === null || (row.time !== null && row.time < until));
}

// Unknown values sort last in both directions. Ties are ordered by id.
function sortRows(rows, legend, params) {
  const sort = params.get("sort") || "-time";
  const [sign, column] = sort.startsWith("-") ? [-1, sort.slice(1)] : [1, sort];
  const [protocol, metric] = splitColumn(column, legend);
  const key = (row) => (["id", "time", "tokens", "dollars", "seconds"].includes(column) || column.startsWith(SCORE_PREFIX)
    ? getMeasureValue(row, column) : getMetricValue(findRun(row, protocol), metric));
  return rows.map((row) => [key(row), row])
    .sort(([a, one], [b, other]) => (a === null) - (b === null) || sign * compareValues(a, b) || compareValues(one.id, other.id))
    .map(([, row]) => row);
}

// Splits "protocol/metric". Both names may contain a slash.
function splitColumn(column, legend) {
  const protocol = legend.findLast(({ name }) => column.startsWith(`${name}/`))?.name;
  return protocol === undefined ? [] : [protocol, column.slice(protocol.length + 1)];
}

function listLabels(rows) {
  const labels = [...new Set(rows.flatMap((row) => row.labels))].sort(compareValues);
  return [...Map.groupBy(labels, (label) => label.split("=")[0])]
    .sort(([a], [b]) => compareValues(a, b))
    .map(([key, all]) => ({ key, count: all.length, values: all.length > MAX_LABEL_VALUES ? [] : all }));
}

function computeProtocolTotals(legend, rows, charts) {
  const { name } = legend;
  const runs = rows.flatMap((row) => row.runs.filter((run) => run.name === name).map((run) => ({ ...run, time: row.time })));
  if (!runs.length) return null;
  const activatedOutcomes = getStageOutcomes(legend, "activated");
  const getSide = (row, run = findRun(row, name)) =>
    (run ? run.outcome !== "uncertain" && (activatedOutcomes.includes(run.outcome) ? "with" : "without") :
      !row.activationUnknown && !row.staleProtocols.includes(name) && "without");
  const computeQuartiles = (side) => {
    const tokens = sortNumbers(rows.filter((row) => row.tokens !== null && getSide(row) === side).map((row) => row.tokens));
    return tokens.length ? [0, 0.25, 0.5, 0.75, 1].map((share) => computeQuantile(tokens, share)) : null;
  };
  const requestedMetrics = legend.metrics.filter((entry) => charts.includes(`${name}/${entry.name}`)).map((entry) => entry.name);
  return {
    name,
    ...computeAgentTotals(runs),
    tokens: { with: computeQuartiles("with"), without: computeQuartiles("without") },
    metrics: [...new Set([...legend.headlines, ...requestedMetrics])].map((metric) =>
      computeMetricTotals(legend.metrics.find((entry) => entry.name === metric), runs)),
  };
}

// Agents with the lowest activation rate come first.
function computeAgentTotals(runs) {
  const agents = new Map();
  for (const { agentsEnabled: enabled, agentsActivated: activated, agentsUncertain: uncertain } of runs) {
    for (const name of new Set([...enabled, ...uncertain])) {
      if (!agents.has(name)) agents.set(name, { name, sessions: 0, enabled: 0, activated: 0, uncertain: 0 });
      const agent = agents.get(name);
      agent.sessions += 1;
      agent.enabled += enabled.includes(name);
      agent.activated += activated.includes(name);
      agent.uncertain += uncertain.includes(name);
    }
  }
  const share = ({ sessions, activated, uncertain }) => (activated + uncertain) / sessions;
  const ranked = [...agents.values()].sort((a, b) => share(a) - share(b) || b.sessions - a.sessions || compareValues(a.name, b.name));
  return { agents: ranked.slice(0, MAX_AGENTS), agentCount: ranked.length };
}

function computeMetricTotals({ name, unit, ifUnfinished }, runs) {
  // Do not compute a rate from unfinished runs alone, as for a judged metric without a judge.
  const finished = runs.filter((run) => run.finished);
  const fillValue = !finished.length || finished.some((run) => getMetricValue(run, name) !== null) ? ifUnfinished : null;
  const scored = runs.map((run) => ({ time: run.time, value: getMetricValue(run, name) ?? (run.finished === false ? fillValue : null) }))
    .filter(({ value }) => value !== null);
  const totals = { name, unit, count: scored.length, failed: runs.filter((run) => run.failed.includes(name)).length };
  if (!scored.length) return totals;
  const values = sortNumbers(scored.map((point) => point.value));
  return {
    ...totals,
    mean: computeMean(values),
    median: computeQuantile(values, 0.5),
    histogram: computeHistogram(values, unit),
    trend: computeTrend(scored.filter(({ time }) => time !== null)),
  };
}

function computeHistogram(values, unit) {
  const [low, high] = [values[0], values.at(-1)];
  const [start, size, bins] = unit === "share" && low >= 0 && high <= 1 ? [-0.025, 0.05, 21]
    : high / BINS === low / BINS || (high - low <= 12 && values.every(Number.isInteger)) ? [low - 0.5, 1, Math.trunc(high - low) + 1]
    : [low, high / BINS - low / BINS, BINS];
  const counts = Array(bins).fill(0);
  for (const value of values) counts[Math.min(Math.floor((value - start) / size), bins - 1)] += 1;
  return { start, size, counts };
}

function computeTrend(scored) {
  const times = sortNumbers(scored.map((point) => point.time));
  const span = times.at(-1) - times[0];
  const width = span > 90 * DAY ? 7 * DAY : span > 2 * DAY ? DAY : HOUR;
  const buckets = [...Map.groupBy(scored, ({ time }) => Math.floor(time / width) * width)].sort((a, b) => a[0] - b[0]);
  return { width, times: buckets.map(([time]) => time), means: buckets.map(([, points]) => computeMean(points.map((point) => point.value))) };
}
