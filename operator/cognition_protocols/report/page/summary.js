// The top of the overview: totals with their trends and changes, monitors, rules and skills.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const TREND_HEIGHT = 32;
const MAX_MONITOR_SESSIONS = 5;

function createSvgElement(tag, attributes, ...children) {
  const node = document.createElementNS(SVG_NAMESPACE, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Returns null if no value is known. `sessionCount` is the number of sessions, with or without one.
const getSum = ([sum, count], sessionCount) => (count || !sessionCount ? sum : null);
const getMean = ([sum, count]) => (count ? sum / count : null);
const formatShare = (share) => formatQuantity(share, "share");

function renderSummary({ summary, reading }) {
  const [sessions, dollars, rules, ...scores] = summary.measures;
  const sessionCount = sessions.total[1];
  const getFacetCount = (name, value) => new Map(summary.facets[name]).get(value) ?? 0;
  const renderFacetLink = (name, value, text, className) => getFacetCount(name, value) > 0 &&
    renderSessionsLink({ [name]: value }, `${formatInteger(getFacetCount(name, value))} ${text}`, className);
  const renderTile = ({ measure, title, value, details = [], getValue, format, ...options }) => el("div", { class: "card tile" },
    el("h2", {}, title),
    el("p", { class: "total" }, value),
    el("p", { class: "change" }, !reading && renderChange(measure, sessions, summary.period, { getValue, format, ...options })),
    renderSparkline(title, summary.trend, measure.buckets.map((bucket, index) => getValue(bucket, sessions.buckets[index][1])), format, getValue === getSum),
    el("p", { class: "details" }, details.filter(Boolean).map((detail, index) => [index > 0 && " · ", detail])));
  const renderUnknown = () => el("span", { class: "muted" }, "unknown");
  return sessionCount > 0 && [
    el("div", { class: "tiles" },
      renderTile({
        measure: sessions, title: "Sessions", getValue: getSum, format: formatInteger,
        value: renderSessionsLink({}, formatInteger(sessionCount)),
        details: [renderFacetLink("notes", "broken", "with failures", "bad"), renderFacetLink("notes", "warned", "with warnings"),
          renderFacetLink("notes", "stale", "stale")],
      }),
      renderTile({
        measure: dollars, title: "Cost", getValue: getSum, format: formatUsd,
        value: dollars.total[1]
          ? renderSessionsLink({ sort: "-dollars" }, `${dollars.total[1] < sessionCount ? "≥ " : ""}${formatUsd(dollars.total[0])}`) : renderUnknown(),
        details: [dollars.total[1] > 0 && `${formatUsd(getMean(dollars.total))} a session`, renderFacetLink("cost", "unknown", "unknown")],
      }),
      summary.facets.rules.length > 0 && renderTile({
        measure: rules, title: "Passed all rules", getValue: getMean, format: formatShare, isShare: true,
        value: rules.total[1] ? formatShare(getMean(rules.total)) : renderUnknown(),
        details: [renderFacetLink("rules", "passed", "passed"), renderFacetLink("rules", "violated", "violated", "bad"),
          renderFacetLink("rules", "unknown", "unknown")],
      }),
      scores.map((measure) => {
        const name = measure.name.slice(SCORE_PREFIX.length);
        return renderTile({
          measure, title: `Mean ${name}`, getValue: getMean, format: formatQuantity, value: formatQuantity(getMean(measure.total)),
          details: [renderSessionsLink({ score: name, sort: measure.name }, `${formatInteger(measure.total[1])} scored`)],
        });
      })),
    !reading && summary.period && el("p", { class: "muted footnote" }, describePeriod(summary.period)),
  ];
}

function describePeriod({ start, end, offset }) {
  const formatRange = (shift) => [...new Set([formatDay(start - shift), formatDay(end - 1 - shift)])].join(" to ");
  return `Changes compare ${formatRange(0)} with ${formatRange(offset)}${end % DAY ? ", up to the same time of day" : ""} (UTC).`;
}

function renderChange(measure, sessions, period, { getValue, format, isShare }) {
  if (!period) return null;
  const isSum = getValue === getSum;
  if (isSum && !period.hasHistory) return "no full period before";
  // A sum that omits unknown values is not comparable, so compare the means of the known ones.
  const isPartialSum = isSum && ["current", "previous"].some((key) => measure[key][1] < sessions[key][1]);
  const [current, previous] = ["current", "previous"].map((key) => (isPartialSum ? getMean : getValue)(measure[key], sessions[key][1]));
  if (current === null || previous === null) return `no value in the ${current === null ? "period" : "period before"}`;
  const difference = current - previous;
  const size = Math.abs(difference);
  const amount = isShare ? `${formatQuantity(Number((size * 100).toPrecision(2)))} pt` : isSum && previous ? formatShare(size / previous) : format(size);
  const tone = isShare && difference ? (difference > 0 ? "good" : "bad") : "";
  return [el("strong", { class: tone }, difference ? `${difference > 0 ? "▲" : "▼"} ${amount}` : "No change"),
    parseLocation().params.get("from") ? "" : " in a week",
    " ", el("span", {}, `(${format(previous)} → ${format(current)}${isPartialSum ? " a priced session" : ""})`)];
}

// Renders sums as bars and means as a line. A null among `values` is a gap, never 0.
function renderSparkline(title, trend, values, format, isSum) {
  const known = values.filter((value) => value !== null);
  if (values.length < 2 || !known.length) return el("p", { class: "muted sparkline" }, "Too few dates for a trend");
  const [low, high] = [Math.min(0, ...known), Math.max(0, ...known)];
  const getY = (value) => TREND_HEIGHT - (value - low) / (high - low || 1) * TREND_HEIGHT;
  const path = values.map((value, index) => (value === null ? ""
    : isSum ? `M${index + 0.12} ${TREND_HEIGHT}V${getY(value)}h.76V${TREND_HEIGHT}z`
    : `${(values[index - 1] ?? null) === null ? "M" : "L"}${index + 0.5} ${getY(value)}h0`)).join("");
  const formatBucket = (index) => (trend.width < DAY ? formatTime : formatDay)(trend.start + index * trend.width);
  const label = `Trend of ${title} since ${formatBucket(0)}: first ${format(known[0])}, last ${format(known.at(-1))}`;
  return createSvgElement("svg",
    { class: "sparkline", role: "img", "aria-label": label, viewBox: `0 0 ${values.length} ${TREND_HEIGHT}`, preserveAspectRatio: "none" },
    createSvgElement("path", { d: path, class: isSum ? "bars" : "line" }),
    ...values.map((value, index) => createSvgElement("rect", { x: index, width: 1, height: TREND_HEIGHT },
      createSvgElement("title", {}, `${formatBucket(index)}: ${value === null ? "no value" : format(value)}`))));
}

// Renders a link with a bar, a count and a percentage. The bar and the percentage both show `share`.
const renderBarLine = (link, count, share, tone = "") => {
  link.append(" ", el("span", { class: `bar ${tone}` }, el("span", { style: `width:${share * 100}%` })),
    el("strong", {}, formatInteger(count)), " ", el("span", { class: "muted" }, formatShare(share)));
  return el("li", {}, link);
};

function renderRankings({ summary: { facets, measures: [sessions] } }) {
  const renderRanking = (title, facet, tone, view, footnote, getDenominator) => facets[facet].length > 0 && el("section", { class: "card" },
    el("div", { class: "title" }, el("h2", {}, title), el("a", { href: buildViewHash(view) }, `All ${view}`)),
    el("ol", { class: "funnel ranking", "aria-label": title }, facets[facet].map(([value, count], index) =>
      renderBarLine(renderSessionsLink({ [facet]: value }, el("span", {}, value)), count, count / getDenominator(count, index), tone))),
    el("p", { class: "muted footnote" }, footnote));
  return [
    renderRanking("Most violated rules", "violated", "bad", "rules", "Sessions that violated the rule, of those that passed or violated it.",
      (count, index) => count + facets.passed[index][1]),
    renderRanking("Most used skills", "skill", "", "skills", "Sessions that are known to have used the skill.", () => sessions.total[1]),
  ];
}

let isLoadingMonitors = false;
let renderedMonitorsJson = null;

// An evaluation can be slow, so the rest of the overview does not wait for it.
async function refreshMonitors() {
  if (isLoadingMonitors || !source.live) return;
  isLoadingMonitors = true;
  const report = await source.monitors().catch((error) => ({ error: error.message }));
  isLoadingMonitors = false;
  if (renderedMonitorsJson === (renderedMonitorsJson = JSON.stringify(report))) return;
  replaceContent(byId("monitors"), report.error
    ? el("p", { class: "warn" }, `⚠ The status of monitors is unknown. ${report.error}`)
    : report.monitors.length > 0 && renderMonitors(report.monitors));
}

function renderMonitors(monitors) {
  const [failing, unknown, passing] = ["False", "Unknown", "True"].map((status) => monitors.filter(({ passed }) => passed === status));
  const renderMonitor = (tone) => ({ name, message, spec, objectives }) => {
    const sessionIds = [...new Set(objectives.flatMap((objective) => objective.offendingSessions))].slice(0, MAX_MONITOR_SESSIONS);
    return el("div", { class: "marked" }, el("span", { class: tone, "aria-hidden": true }, TONE_MARKS[tone]),
      el("div", {}, el("strong", {}, name), ` ${message} `, el("span", { class: "muted" }, `(last ${spec.window})`),
        sessionIds.length > 0 && el("p", { class: "actions" }, sessionIds.map((id) => el("a", { href: buildSessionHash(id) }, id)))));
  };
  const counts = [[failing, "failing"], [unknown, "unknown"], [passing, "passing"]]
    .filter(([items]) => items.length).map(([items, status]) => `${items.length} ${status}`);
  return el("section", { class: failing.length ? "card failing" : "card" },
    el("div", { class: "title" }, el("h2", {}, `Monitors: ${counts.join(", ")}`), el("span", { class: "muted footnote" }, "Filters do not apply")),
    failing.map(renderMonitor("bad")), unknown.map(renderMonitor("warn")),
    passing.length > 0 && el("details", {}, el("summary", {}, `${passing.length} passing`), passing.map(renderMonitor("good"))));
}
