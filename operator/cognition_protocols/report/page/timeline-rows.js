// The timeline's list of calls: nesting, user messages, usage and duration.

const COMPACT_NUMBER = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const USAGE_HEADINGS = ["Tokens in", "Cached", "Out", "Cost"];

function renderCallTitle({ kind, name, callee }) {
  if (kind === "turn") return "begins a turn";
  if (callee) return ["→ ", el("bdi", {}, callee)];
  return el("bdi", {}, name || `${kind} call`);
}

// A key is PROTOCOL/rule/NAME.
const parseRuleKey = (key) => ({ protocol: key.split("/rule/")[0], rule: key.split("/rule/").at(-1) });

const renderCallHeading = (call) => [
  el("bdi", { class: "agent" }, call.agent), " ", renderCallTitle(call),
  call.failed && [" ", el("span", { class: "flag bad" }, "✗ failed")],
  call.violatedRules?.map((key) => [" ", el("span", { class: "flag bad" }, `⚑ ${parseRuleKey(key).rule}`)]),
];

function formatElapsed(seconds) {
  if (seconds === null) return "";
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  const [hours, minutes, rest] = [seconds / 3600, (seconds / 60) % 60, seconds % 60].map(Math.floor);
  return `${hours ? `${hours}:${String(minutes).padStart(2, "0")}` : minutes}:${String(rest).padStart(2, "0")}`;
}

const renderCallColumnHeadings = () => el("div", { class: "call-columns", "aria-hidden": true },
  el("span", {}, "Call"),
  el("span", { class: "usage" }, USAGE_HEADINGS.map((heading) => el("span", {}, heading))),
  el("span", { class: "duration" }, "Duration"));

function renderCallUsage(call, isTraced) {
  const usage = call.kind === "model" ? call : call.subtotal;
  if (!usage) return null;
  const { inputTokens, cacheReadTokens, outputTokens, dollars } = usage;
  const format = (value, formatValue) => (value === null ? "?" : formatValue(value));
  const cells = [
    [format(inputTokens, COMPACT_NUMBER.format), "in"],
    [format(cacheReadTokens, (tokens) => formatQuantity(tokens / (inputTokens || 1), "share")), "cached"],
    [format(outputTokens, COMPACT_NUMBER.format), "out"],
    [isTraced ? format(dollars, formatUsd) : "…", dollars === null ? "cost" : ""],
  ];
  return el("span", { class: call.subtotal ? "usage subtotal" : "usage", title: Boolean(call.subtotal) && "The sum of the calls nested in it" },
    cells.map(([text, unit]) => el("span", { "data-unit": unit }, text)));
}

// A full bar is the session's longest call. A turn can be longer, so its bar is an outline.
function renderCallDuration({ seconds, kind, callee }, longestSeconds) {
  if (!seconds || !longestSeconds) return null;
  const width = `width:${Math.min(seconds / longestSeconds, 1) * 100}%`;
  return el("span", { class: "duration" },
    el("span", { class: "track" }, el("i", { class: (kind === "turn" || callee !== null) && "outline", style: width })),
    el("span", {}, formatDuration(seconds)));
}

function renderCallPreview(call, nextCall, query) {
  if (call.match) return el("bdi", { class: "said" }, highlightQuotes(call.match, [query]));
  if (call.quotes.length) return el("bdi", { class: "said quoted" }, call.quotes.slice(0, 2).map((quote) => `“${quote}”`).join(" "));
  // A turn's request is usually the user message of its first model call.
  const messages = call.kind === "turn" ? call.userMessages ?? nextCall?.userMessages : null;
  if (messages?.some((message) => message.startsWith(call.preview.replace(/…$/, "")))) return null;
  return el("bdi", { class: "said" }, call.error && [el("span", { class: "bad" }, call.error), " · "], call.preview);
}

// `getRowAttributes(call)` returns the attributes of a row's link.
function renderCallRows(page, query, getRowAttributes) {
  const phases = new Map(page.phases.map((phase) => [phase.key, phase]));
  const isFiltered = page.total < page.callCount;
  let heading = "";
  return page.calls.map((call, index) => {
    const [previousHeading, currentHeading] = [heading, call.phases.map((key) => formatPhaseTitle(phases.get(key))).join(" · ")];
    heading = currentHeading;
    // A filter hides parents, so indentation would nest a call under an unrelated row.
    const style = `${getLaneStyle(findLaneIndex(page, call.agent))};--depth:${isFiltered ? 0 : call.depth ?? 0}`;
    return el("li", {},
      currentHeading !== previousHeading && el("div", { class: "phase" }, currentHeading || "Outside the phases"),
      el("a", { class: call.failed || call.violatedRules ? "call problem" : "call", style, ...getRowAttributes(call) },
        call.userMessages?.map((text) => el("span", { class: "user-message" }, el("b", {}, "User "), el("bdi", {}, text))),
        el("span", { class: "what" }, el("i", { class: `dot ${call.failed ? "failed" : call.kind}` }), renderCallHeading(call)),
        renderCallUsage(call, page.traced),
        renderCallDuration(call, page.longestSeconds),
        renderCallPreview(call, page.calls[index + 1], query),
        page.longestSeconds !== null && call.start !== null && el("span", { class: "when" }, `at ${formatElapsed(call.start)}`)));
  });
}
