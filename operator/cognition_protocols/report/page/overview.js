// The overview: its layout, and each protocol's use, agents, metrics and cost across sessions.

const VISIBLE_AGENT_COUNT = 6;

let renderedTotals = null;

async function loadOverviewView({ params }, signal) {
  const totals = await source.overview(params, signal);
  refreshMonitors();
  return () => drawOverview(totals, params);
}

function drawOverview(totals, params) {
  const { total, matched, legend, funnels, protocols, reading } = renderedTotals = totals;
  const all = `${pluralize(total, "session")}${reading ? " so far" : ""}`;
  const count = !total ? (reading ? "Reading the sessions" : "No sessions") : matched === total ? all : `${formatInteger(matched)} of ${all}`;
  if (byId("count").textContent !== count) byId("count").textContent = count;
  byId("overview").classList.toggle("empty", !total);
  replaceContent(byId("progress"), renderProgress(totals));
  const findLegend = ({ name }) => legend.find((entry) => entry.name === name);
  showFilters(totals, params);
  replaceContent(byId("summary"), renderSummary(totals));
  replaceContent(byId("rankings"), renderRankings(totals));
  // A protocol without skills applies to all that it selects, so its use says nothing.
  replaceContent(byId("funnels"), funnels.map((entry) => findLegend(entry).hasSkills && renderFunnel(entry, findLegend(entry), params)));
  replaceContent(byId("table"), renderSessionTable(totals, params));
  replaceContent(byId("protocols"), protocols.map((entry) => renderProtocolCard(entry, findLegend(entry), params)));
}

function renderProgress({ total, reading, stale = {}, warnings = [] }) {
  const expectedCount = reading?.of;
  const [first, ...more] = warnings.map((warning) => el("p", { class: "warn" }, `⚠ ${warning}`));
  return [
    reading && el("p", { class: "notice" },
      `The server is still reading${expectedCount ? `: ${formatInteger(total)} of ${pluralize(expectedCount, "session")} are in` : ""}.`,
      total > 0 && " It takes the newest first, and every number here is of those alone.",
      el("progress", { "aria-label": "Sessions read", ...(expectedCount && { value: total, max: expectedCount }) })),
    !reading && !total && renderMuted(source.live
      ? "No session has been analysed yet. Each appears here as soon as it is."
      : "There was nothing to report on. Check the paths or the filters of the command."),
    ...Object.entries(stale).map(([name, count]) => el("p", { class: "warn" },
      `⚠ ${pluralize(count, "session")} left out of the results of ${name}: not analysed with its current revision`)),
    // Collapse further warnings, since one per unreadable file would push the results off the screen.
    first,
    more.length > 0 && el("details", {}, el("summary", { class: "warn" }, pluralize(more.length, "more warning")), more),
  ];
}

function renderFunnel({ name, count, stages: counts }, { stages }, params) {
  const lines = stages.map(({ key, title, depth, tone }, index) => {
    const isSelected = params.get("outcome") === key;
    const href = buildUpdatedHash({ protocol: name, outcome: key, page: null });
    return (counts[index] > 0 || isSelected || ["enabled", "activated"].includes(key)) && renderBarLine(
      el("a", { id: `stage-${name}-${key}`, class: `depth-${depth}`, href, "aria-current": isSelected }, el("span", {}, title)),
      counts[index], counts[index] / count, tone);
  });
  return el("section", { class: "card" }, el("h2", {}, name.toUpperCase()),
    el("ol", { class: "funnel", "aria-label": `Outcomes of ${name.toUpperCase()}` }, lines),
    el("p", { class: "muted footnote" }, `Of ${pluralize(count, "session")} with any sign of it${params.get("outcome") ? ", whatever the outcome" : ""}.`));
}

function renderProtocolCard(totals, legend, params) {
  const { name } = totals;
  const charts = params.getAll("chart");
  const selectChart = ({ target }) => navigate({ chart: [...charts.filter((key) => !key.startsWith(`${name}/`)), target.value] });
  const picker = el("select", { id: `chart-${name}`, onchange: selectChart }, renderOption("", "choose"), renderMetricOptions(legend));
  picker.value = charts.find((key) => key.startsWith(`${name}/`)) ?? "";
  return el("section", { class: "card" },
    el("h2", {}, `${name.toUpperCase()} in these sessions`),
    legend.hasSkills && el("div", { class: "columns wide" }, renderAgentUse(totals), renderTokenComparison(totals.tokens)),
    el("div", { class: "columns aligned" }, totals.metrics.map((metric) => renderMetricPanel(legend, metric))),
    legend.metrics.length > 0 && el("p", {}, el("label", { class: "muted" }, "Another metric ", picker)));
}

function renderAgentUse({ name: protocol, agents, agentCount }) {
  const lines = agents.map((agent) => {
    const { name, enabled, activated, uncertain } = agent;
    const renderCount = (key) => renderSessionsLink({ [`agent-${key}`]: `${protocol}/${name}` }, formatInteger(agent[key]));
    return [
      el("strong", {}, renderSessionsLink({ agent: name }, name)),
      enabled > 0 && [" had it in ", renderCount("enabled"), " of these sessions"],
      enabled > 0 && (activated > 0 || !uncertain) && [", and used it in ", activated ? renderCount("activated") : "none of them"],
      uncertain > 0 && [`${enabled ? ", and" : ""} may have used it in `, renderCount("uncertain"), activated > 0 && " more"],
    ];
  });
  return renderPanel("Use by agent, least first",
    lines.length ? renderList(lines.slice(0, VISIBLE_AGENT_COUNT)) : renderMuted("These reports name no agent."),
    agentCount > VISIBLE_AGENT_COUNT && el("details", {}, el("summary", {}, `${formatInteger(agentCount - VISIBLE_AGENT_COUNT)} more`),
      renderList(lines.slice(VISIBLE_AGENT_COUNT)),
      agentCount > agents.length && renderMuted(`${pluralize(agentCount - agents.length, "agent")} that use it as often or more are not listed.`)));
}

function renderTokenComparison(tokens) {
  const title = "Tokens a session, with and without it";
  const sides = ["with", "without"].filter((side) => tokens[side]);
  if (!sides.length) return renderPanel(title, renderMuted("No session reports its tokens and tells whether it was used."));
  const description = `Median ${sides.map((side) => `${formatInteger(tokens[side][2])} ${side}`).join(", ")}.`;
  const boxes = sides.toReversed().map((side) => {
    const [lowerfence, q1, median, q3, upperfence] = tokens[side].map((value) => [value]);
    return { type: "box", orientation: "h", y: [side], lowerfence, q1, median, q3, upperfence, hoverinfo: "x" };
  });
  return renderPanel(title, createChart(description, 96, boxes, { xaxis: { rangemode: "tozero" } }),
    renderMuted(`${description} Observed, not causal: the sessions may have had different tasks.`));
}

function renderMetricPanel(legend, { name, unit, count, failed, mean: average, median, histogram, trend }) {
  const title = getMetricTitle(name);
  const failures = failed > 0 && el("p", { class: "bad" }, `It failed in ${pluralize(failed, "session")}.`);
  if (!count) return renderPanel(renderMetricLabel(name), renderMuted("Not scored in these sessions."), failures);
  const center = unit === "boolean" ? `${formatQuantity(average, "share")} yes` : `Median ${formatQuantity(median, unit)}`;
  const description = `${center} in ${pluralize(count, "session")}`;
  const { start, size, counts } = histogram;
  const bars = {
    type: "bar", x: counts.map((_, index) => start + (index + 0.5) * size), y: counts,
    width: size * 0.88, hovertemplate: "%{y:,} sessions<extra></extra>",
  };
  const xaxis = unit === "boolean" ? { tickvals: [0, 1], ticktext: ["no", "yes"], range: [-0.5, 1.5] }
    : size === 0.05 ? getAxisOptions(unit) : size === 1 ? { dtick: 1 } : {};
  const column = `${legend.name}/${name}`;
  const sort = async () => {
    await navigate({ sort: getWorstFirstSort(column, [legend]), column: [...new Set([...parseLocation().params.getAll("column"), column])], page: null });
    byId(`sort-${column}`)?.focus();
  };
  return renderPanel(renderMetricLabel(name),
    el("div", {}, renderMuted(description), failures),
    createChart(`Spread of ${title}. ${description}`, 120, [bars], { xaxis, yaxis: { ...buildAxisTitle("sessions"), nticks: 3 } }),
    renderTrendChart(title, unit, trend),
    el("p", {}, el("button", {
      id: `rank-${column}`, class: "link", type: "button", onclick: sort, "aria-label": `Sort the sessions by ${title}`,
    }, "Sort the sessions by it")));
}

function renderTrendChart(title, unit, { width, times, means }) {
  if (times.length < 2) return renderMuted("Too few dates for a trend.");
  const period = width > DAY ? "weekly" : width > HOUR ? "daily" : "hourly";
  const line = { mode: "lines+markers", x: times.map(formatTime), y: means, line: { width: 1.5 }, marker: { size: 4, color: getColour("accent") } };
  const [first, last] = [means[0], means.at(-1)].map((mean) => formatQuantity(mean, unit === "boolean" ? "share" : unit));
  const description = `The ${period} mean of ${title} went from ${first} to ${last}`;
  return createChart(description, 120, [line], {
    xaxis: { showgrid: false, nticks: 4, tickformat: width === HOUR ? "%b %-d %H:%M" : "%b %-d" },
    yaxis: { ...getAxisOptions(unit), ...buildAxisTitle(`${period} mean`), nticks: 4 },
  });
}
