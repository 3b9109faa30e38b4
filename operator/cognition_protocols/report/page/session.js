// The session view: its totals, outcomes and rules, the timeline, and the evidence for each finding.

// How long to wait for the timeline, so that most sessions render in one pass. A long one does not wait.
const TIMELINE_WAIT_MS = 200;
const MAX_LISTED_FAILURES = 3;
// The titles of the warnings that are shown as a state of the session, by code.
const SESSION_STATES = new Map([
  ["Stale", "Stale"], ["ProtocolChanged", "Stale"], ["SessionLive", "Live"],
  ["ContentExpired", "Partly expired"], ["CallsDeleted", "Partly expired"],
]);

async function renderSession({ row, result, ruleDescriptions, canAnnotate }, { params }) {
  const renderLink = (changes, onShow, children, attributes) => el("a", {
    href: buildUpdatedHash(changes), ...attributes, onclick: onPlainClick(() => onShow(timeline.choose(changes))),
  }, children);
  const renderTimelineLink = (changes, children) =>
    renderLink({ ...NO_CALL_FILTERS, call: null, ...changes }, (shown) => shown.then(timeline.focus), children);
  const renderRuleLink = (selection, children, attributes) =>
    renderLink({ protocol: null, rule: null, violation: null, cause: null, offender: null, call: null, ...selection }, () => {
      rules.show();
      rules.focus();
    }, children, attributes);

  const rules = createSessionRulesView(result, ruleDescriptions, { renderRuleLink, renderCallLink: (call, text) => renderTimelineLink({ call }, text) });
  const states = el("div", {}, listSessionStates(result).map(([title, text]) => renderSessionState(title, text)));
  const failureCount = el("dd", {}, "…");
  const failures = el("div", { class: "session-fact", hidden: "" });
  let isLoaded = false;
  const timeline = createTimelineView(result, {
    onLoad(page) {
      bindEvidenceLinks(view, page, timeline);
      if (isLoaded) return;
      isLoaded = true;
      replaceContent(failureCount, page.failureCount ? renderTimelineLink({ only: "failures" }, formatInteger(page.failureCount)) : "none seen");
      if (page.failureCount) drawFailedCalls(failures, result, renderTimelineLink);
    },
    onError(error) {
      if (!isLoaded) failureCount.textContent = "unknown";
      if (error.reason === "SessionExpired") {
        replaceContent(states, renderSessionState("Expired", "The conversation is deleted. These results were kept from before."));
      }
    },
    renderViolations: (call) => renderCallViolations(call, result, renderRuleLink),
  });
  // The server reads the session while the rest is rendered.
  const timelineRendered = timeline.show();
  const view = el("div", {},
    el("p", {}, el("a", { href: getOverviewHash() }, "← All sessions")),
    el("h1", { tabindex: -1 }, result.sessionId),
    el("p", { class: "tags muted" },
      [row.time !== null && `${formatTime(row.time)} UTC`, result.agents.length > 0 && `agents: ${result.agents.join(", ")}`]
        .filter(Boolean).join(" · "),
      row.labels.map((label) => [" ", el("bdi", {}, label)])),
    states,
    el("div", { class: "card verdicts-of-session" },
      renderSessionTotals(result.counts, row.tokens, failureCount),
      row.verdicts.map((line, index) => renderSummaryLine(line, row.runs[index], result.protocols[index], renderRuleLink)),
      result.failures.map(({ protocol, reason, message }) =>
        el("p", { class: "bad" }, `✗ ${reason} for ${protocol}: ${message}`)),
      renderSessionWarnings(result),
      !result.protocols.some((run) => run.activated && run.enabledEvidence !== "selector") && renderSkillSummary(result),
      failures,
      renderSessionScores(result, canAnnotate)),
    rules.node,
    timeline.node,
    result.protocols.map(renderProtocolSection),
    renderCostSection(result),
    renderSkillSection(result));

  const isRerender = !byId("session").hidden && byId("session").querySelector("h1")?.textContent === result.sessionId;
  const isLong = result.counts.llmCalls + result.counts.toolCalls >= LAZY_TRACE_THRESHOLD;
  if (!isLong) await Promise.race([timelineRendered, new Promise((resolve) => setTimeout(resolve, TIMELINE_WAIT_MS))]);
  // By the next frame the view is attached, unless a newer view replaced it.
  timelineRendered.then(() => requestAnimationFrame(() => {
    if (!view.isConnected) return;
    timeline.reveal();
    if (history.state?.left) restorePosition(view, history.state.left);
    else if (isRerender) return;
    else if (["call", "about", "only", "q"].some((name) => params.has(name))) timeline.focus();
    else if (params.has("rule")) rules.focus();
  }));
  return view;
}

// Returns pairs of a title and a warning.
const listSessionStates = ({ warnings, warningCodes }) => warnings
  .map((warning, index) => [SESSION_STATES.get(warningCodes[index]), warning.replace(/^stale: /, "")]).filter(([title]) => title);

const renderSessionState = (title, text) => el("p", { class: "notice session-state" }, el("strong", {}, `${title}: `), renderInlineCode(text));

function renderSessionWarnings({ warnings, warningCodes }) {
  const lines = warnings.filter((_, index) => !SESSION_STATES.has(warningCodes[index]))
    .map((warning) => el("p", { class: "warn" }, "⚠ ", renderInlineCode(warning)));
  return lines.length > 2 ? el("details", {}, el("summary", { class: "warn" }, pluralize(lines.length, "warning")), lines) : lines;
}

const formatSessionCost = ({ dollars, dollarsLowerBound }) =>
  (dollars === null && dollarsLowerBound ? `at least ${formatUsd(dollarsLowerBound)}` : formatUsd(dollars));

function renderSessionTotals(counts, tokens, failureCount) {
  const formatCount = (count) => (count === null ? "unknown" : formatInteger(count));
  const cached = counts.cacheReadTokens > 0 && `${formatQuantity(counts.cacheReadTokens / counts.inputTokens, "share")} of input cached`;
  const totals = [
    ["Cost", formatSessionCost(counts)],
    ["Tokens", [counts.uncountedCalls > 0 && "at least ", formatCount(tokens), cached && el("small", {}, cached)]],
    ["Duration", formatDuration(counts.seconds)],
    ["Model calls", formatCount(counts.llmCalls)],
    ["Tool calls", formatCount(counts.toolCalls)],
  ];
  return el("dl", { class: "session-totals" },
    totals.map(([title, value]) => el("div", {}, el("dt", {}, title), el("dd", {}, value))),
    el("div", {}, el("dt", {}, "Failed calls"), failureCount));
}

async function drawFailedCalls(container, { sessionId }, renderTimelineLink) {
  const params = { only: "failures", limit: MAX_LISTED_FAILURES, trace: false };
  const page = await source.timeline(sessionId, params).catch(() => null);
  // The timeline reports its own errors.
  if (!page) return;
  container.hidden = false;
  replaceContent(container, el("h2", {}, "Errors"), el("ul", { class: "failed-calls" },
    page.calls.map((call) => el("li", {},
      renderTimelineLink({ call: call.id }, call.name || call.agent), " ", el("bdi", { class: "bad" }, call.error ?? "failed"))),
    page.total > page.calls.length && el("li", {}, renderTimelineLink({ only: "failures" }, `All ${formatInteger(page.total)} failed calls`))));
}

function renderCallViolations(call, result, renderRuleLink) {
  return call.violatedRules && listSessionRules(result).map(({ protocol, name, violations }) => {
    const index = violations.findIndex((violation) => listViolationCallIds(violation, result)[0] === call.id);
    return index >= 0 && el("p", { class: "call-violation" }, renderInlineCode(describeViolation(violations[index])), " ",
      renderRuleLink({ protocol, rule: name, violation: index + 1 }, `Show ${name}`));
  });
}

function renderSummaryLine(line, run, protocol, renderRuleLink) {
  const violated = protocol?.rules?.find(({ status }) => status === "violated");
  const tone = violated ? "bad" : ["good", "bad"].includes(run?.tone) ? run.tone : "muted";
  return el("div", { class: "verdict-line", style: `--tone:var(--${tone})` },
    el("p", { class: "verdict" }, line),
    violated
      ? renderRuleLink({ protocol: protocol.name, rule: violated.name }, "Show why", { class: "why" })
      : run && renderEvidenceLink(`${run.name}/verdict`, tone === "muted" ? "Show the calls" : "Show why", { class: "why", hidden: "" }));
}

function renderSkillSummary({ skills, listingSeen, useSeen }) {
  const describe = (label, matching) => matching.length > 0 && `${label}: ${matching.map(({ name }) => name).join(", ")}.`;
  const unusedCount = skills?.filter(({ listed, used }) => listed && used === false).length;
  const sentences = skills ? [
    describe("Used", skills.filter(({ used }) => used)) || (useSeen && skills.every(({ used }) => used === false) && "None was used."),
    describe("Refused", skills.filter(({ agentsFailed }) => agentsFailed.length)),
    describe("May have been used", skills.filter(({ used }) => used === null)),
    unusedCount && `${formatInteger(unusedCount)} listed and not used.`,
    !useSeen && "The recording may not show every use.",
    !listingSeen && "The recording does not show which were listed.",
  ] : ["This result was stored without skills."];
  return el("div", { class: "session-fact" }, el("h2", {}, "Skills"), el("div", {}, sentences.filter(Boolean).join(" ")));
}

function renderSkillSection({ skills }) {
  if (!skills?.length) return null;
  const formatAgents = (value, agents) => (value === null ? "unknown" : value ? agents.join(", ") || "yes" : "no");
  const rows = skills.toSorted((a, b) => Boolean(b.used) - Boolean(a.used)).map((skill) => [
    skill.name,
    el("span", { class: skill.used ? "good" : "muted" }, formatAgents(skill.used, skill.agentsUsed),
      skill.agentsFailed.length > 0 && el("span", { class: "bad" }, `; refused for ${skill.agentsFailed.join(", ")}`)),
    formatAgents(skill.listed, skill.agentsListed),
    renderNumberCell(skill.listingTokens === null ? "unknown" : formatInteger(skill.listingTokens)),
  ]);
  return el("section", { class: "card" }, el("h2", {}, "Skills in this session"),
    renderStackedTable(["Skill", "Used by", "Listed for", renderNumberCell("Tokens to list it", "th")], rows, "labelled"));
}

// Renders an anchor for the evidence with `key`. It gets an href if the timeline has such calls.
const renderEvidenceLink = (key, children, attributes) => el("a", { "data-about": key, ...attributes }, children);
// Renders an evidence link whose text is the number of calls.
const renderCallCountLink = (key) => renderEvidenceLink(key, null, { class: "count nowrap", hidden: "" });

function bindEvidenceLinks(view, page, timeline) {
  const phases = page.phases.filter((phase) => phase.count).map((phase) => ({ ...phase, call: null }));
  const links = new Map([...phases, ...page.links].map((link) => [link.key, link]));
  [...view.querySelectorAll("a[data-about]")].forEach((anchor, index) => {
    const link = links.get(anchor.dataset.about);
    if (!link || anchor.href) return;
    const selection = { ...NO_CALL_FILTERS, about: link.key, call: link.call };
    Object.assign(anchor, { href: buildUpdatedHash(selection), title: link.title, hidden: false });
    if (anchor.matches(".count")) anchor.textContent = pluralize(link.count, "call");
    anchor.onclick = onPlainClick(() => {
      history.replaceState({ left: { index, scroll: scrollY } }, "");
      timeline.choose(selection).then(timeline.focus);
    });
  });
}

// After Back, restores the focus and scroll position from before the link was followed.
function restorePosition(view, { index, scroll }) {
  history.replaceState(null, "");
  view.querySelectorAll("a[data-about]")[index]?.focus({ preventScroll: true });
  scrollTo(0, scroll);
}

// A table whose rows become blocks on a narrow screen. Each cell then shows its heading.
function renderStackedTable(headings, rows, kind = "") {
  const container = renderTable(headings, rows, `stacked ${kind}`);
  const labels = [...container.querySelectorAll("th")].map((heading) => heading.textContent);
  for (const cell of container.querySelectorAll("td")) cell.dataset.label = labels[cell.cellIndex];
  return container;
}

// Reasons and warnings mark command names with backticks.
const renderInlineCode = (text) =>
  text.split(/`([^`\n]+)`/).map((segment, index) => (index % 2 ? el("code", {}, segment) : segment));

function renderCostSection({ counts, agentCounts, protocols }) {
  if (!agentCounts || !counts.llmCalls) return null;
  const formatCount = (value) => (value === null ? "unknown" : formatInteger(value));
  const buildRow = (name, usage) => [name, ...[
    ...[usage.llmCalls, usage.inputTokens, usage.cacheReadTokens, usage.cacheWriteTokens, usage.outputTokens].map(formatCount),
    formatSessionCost(usage), formatDuration(usage.seconds),
  ].map((text) => renderNumberCell(text))];
  const titles = ["Model calls", "Tokens in", "Cache reads", "Cache writes", "Tokens out", "Cost", "Time"];
  return el("section", { class: "card" },
    el("h2", {}, "Cost and time"),
    renderStackedTable(["Part", ...titles.map((title) => renderNumberCell(title, "th"))], [
      buildRow("the whole session", counts),
      ...Object.entries(agentCounts).filter(([, usage]) => usage.llmCalls).map(([name, usage]) => buildRow(`agent ${name}`, usage)),
      ...protocols.filter((protocol) => protocol.counts).map((protocol) => buildRow(protocol.name.toUpperCase(), protocol.counts)),
    ]));
}

function renderProtocolSection(protocol) {
  // The rules have their own section.
  const metrics = protocol.metrics.filter(({ group }) => !(protocol.rules && group === "rules"));
  if (protocol.enabledEvidence === "selector" && protocol.rules && !metrics.length) return null;
  const view = Object.keys(protocol.details).length > 0 && PROTOCOL_VIEWS.get(protocol.name);
  return el("section", { class: "card" },
    el("h2", {}, protocol.name.toUpperCase()),
    view ? view(protocol.details, protocol.finished) : renderDeclaredSteps(protocol),
    renderParticipation(protocol),
    renderMetricTables({ ...protocol, metrics }));
}

// Each item of `phases` is [link key, name, status].
function renderPhaseList(title, phases) {
  return renderPanel(title, el("ol", { class: "steps" }, phases.map(([key, name, status]) => {
    const [style, mark, suffix] = PHASE_STATES[status];
    return el("li", { class: style }, renderEvidenceLink(key, `${mark} ${name}${suffix}`));
  })));
}

function renderDeclaredSteps({ name, metrics, details }) {
  if (!details.steps || !metrics.some((metric) => metric.name === "StepsCompleted" && metric.group === "steps")) return null;
  return renderPhaseList("Steps", details.steps.map((step, index) =>
    [`${name}/phase/step-${index + 1}`, step.name, step.state === "not tried" ? "not_run" : step.state]));
}

function renderParticipation({ name, agentsEnabled, agentsActivated, agentsUncertain, evidence }) {
  const formatAgents = (agents) => agents.join(", ") || (agentsUncertain.length ? "unknown" : "nobody");
  const rows = evidence.map(({ kind, agent, skill, rule, spanId }) => [kind, agent, skill, rule, spanId]);
  return renderPanel("Who had it and who used it",
    el("p", {}, `Had it: ${formatAgents(agentsEnabled)}. `, renderCallCountLink(`${name}/enabled`)),
    el("p", {}, `Used it: ${formatAgents(agentsActivated)}. `, renderCallCountLink(`${name}/activated`)),
    agentsUncertain.length > 0 && el("p", {}, `May have used it: ${formatAgents(agentsUncertain)}.`),
    evidence.some(({ kind }) => kind === "attempted") && el("p", {}, "The harness refused an attempt. ", renderCallCountLink(`${name}/attempted`)),
    rows.length > 0 && el("details", {}, el("summary", {}, "Evidence"),
      renderStackedTable(["Finding", "Agent", "Skill", "Rule", "Span"], rows)));
}

function renderMetricTables({ name, metrics }) {
  const scored = metrics.filter((metric) => metric.status === "scored");
  const others = metrics.filter((metric) => metric.status !== "scored");
  const buildRow = (metric) => [
    renderMetricLabel(metric.name),
    renderNumberCell(formatQuantity(metric.value, metric.unit)),
    renderReasoning(metric.reasoning),
    renderCallCountLink(`${name}/metric/${metric.name}`),
  ];
  const groups = [...Map.groupBy(scored, (metric) => metric.group)].map(([group, members]) =>
    renderPanel(`Metrics: ${group}`,
      renderStackedTable(["Metric", renderNumberCell("Value", "th"), "Why", "Behind it"], members.map(buildRow), "metrics")));
  const collapsed = [...Map.groupBy(others, (m) => `${m.status}: ${m.reason}`)].map(([reason, members]) =>
    el("details", {},
      el("summary", { class: members[0].status === "failed" && "bad" }, pluralize(members.length, "metric"), " ", renderInlineCode(reason)),
      renderList(members.map((metric) => renderMetricLabel(metric.name)))));
  return [groups, collapsed];
}

// Reasoning is text, JSON, or text followed by "; " and JSON.
function renderReasoning(text) {
  const [, description = "", data] = text.match(/^(?:(.*?); )??([[{].*)$/s) ?? [];
  try {
    const details = JSON.stringify(JSON.parse(data), null, 2);
    return [renderInlineCode(description), el("details", {}, el("summary", {}, "details"), el("pre", {}, details))];
  } catch {
    return renderInlineCode(text);
  }
}
