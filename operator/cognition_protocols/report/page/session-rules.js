// The rules of a session. The URL hash selects one:
//
//   rule       the rule's name
//   protocol   its protocol, needed only if several have a rule of that name
//   violation  the number of a violation, from 1
//   cause, offender   without `violation`, the first violation with this cause and agent

const SESSION_RULE_STATES = new Map([
  ["violated", ["bad", "✗ Violated"]],
  ["unknown", ["warn", "? Unknown"]],
  ["passed", ["good", "✓ Passed"]],
  ["not-applicable", ["muted", "– Not applicable"]],
]);
const VIOLATION_DESCRIPTIONS = {
  missing: "The required call is missing.",
  mismatch: "The nearest call does not satisfy the rule's condition.",
  stale: "The required call was not repeated after a later change.",
  misordered: "The required call came in the wrong order.",
  count: "The number of calls is outside the rule's limit.",
};
// A violation of a count may have many related calls.
const MAX_RELATED_CALLS = 2;
const MIN_NAME_SIMILARITY = 0.7;
// If more rules than this passed or do not apply, they are collapsed.
const MAX_UNCOLLAPSED_RULES = 3;

function listSessionRules({ protocols }) {
  const statuses = [...SESSION_RULE_STATES.keys()];
  return protocols.flatMap(({ name, rules = [] }) => rules.map((rule) => ({ ...rule, protocol: name })))
    .sort((a, b) => statuses.indexOf(a.status) - statuses.indexOf(b.status));
}

// `renderRuleLink(selection, children, attributes)` and `renderCallLink(id, children)` render links within the session.
function createSessionRulesView(result, descriptions, { renderRuleLink, renderCallLink }) {
  const rules = listSessionRules(result);
  const node = el("section", { class: "card session-rules" });

  function show() {
    const { params } = parseLocation();
    const [name, protocol] = [params.get("rule"), params.get("protocol")];
    const selected = rules.find((rule) => rule.name === name && (!protocol || rule.protocol === protocol));
    const isInGroup = ({ cause, agent }) => cause === params.get("cause") && agent === (params.get("offender") ?? "");
    const number = Number(params.get("violation")) || selected?.violations.findIndex(isInGroup) + 1;
    const renderRules = (list) => el("ul", {}, list.map((rule) => renderRule(rule, rule === selected, number)));
    const unremarkable = rules.filter(({ status }) => status === "passed" || status === "not-applicable");
    const collapsed = unremarkable.length > MAX_UNCOLLAPSED_RULES ? unremarkable : [];
    node.hidden = !rules.length && !name;
    replaceContent(node, el("h2", { tabindex: -1 }, "Rules"),
      name && !selected && el("p", { class: "warn" }, `This session has no result for the rule “${name}”.`),
      renderRules(rules.filter((rule) => !collapsed.includes(rule))),
      collapsed.length > 0 && el("details", { open: collapsed.includes(selected) && "" },
        el("summary", {}, `${pluralize(collapsed.length, "rule")} passed or did not apply`), renderRules(collapsed)));
  }

  function renderRule(rule, isSelected, requestedNumber) {
    const [tone, label] = SESSION_RULE_STATES.get(rule.status);
    const number = isSelected && rule.violations[requestedNumber - 1] ? requestedNumber : 1;
    const violation = rule.violations[number - 1];
    const selection = { protocol: rule.protocol, rule: rule.name };
    const isStale = result.staleProtocols?.includes(rule.protocol);
    // The current description may not be that of the rule that gave a stale result.
    const description = !isStale && descriptions[rule.protocol]?.[rule.name];
    return el("li", { "aria-current": isSelected && "true", tabindex: isSelected && -1 },
      el("span", { class: `status ${tone}` }, label),
      el("span", { class: "name" }, el("strong", {}, rule.name), " ", el("span", { class: "muted" }, rule.protocol),
        isStale && el("span", { class: "warn" }, " (stale)"),
        typeof description === "string" && el("small", { class: "muted" }, description)),
      el("span", { class: "reason" }, renderInlineCode(violation ? describeViolation(violation) : describeRuleStatus(rule)),
        rule.violationCount > 1 && !isSelected && el("span", { class: "muted" }, ` And ${formatInteger(rule.violationCount - 1)} more.`)),
      violation && (isSelected
        ? renderRuleLink({}, "Hide the calls")
        : renderRuleLink(selection, "Show the calls", { "aria-label": `Show the calls of ${rule.name}` })),
      violation && isSelected && el("div", { class: "violation" },
        rule.violationCount > 1 && el("p", { class: "actions" },
          `Violation ${number} of ${formatInteger(rule.violationCount)}`,
          rule.violationCount > rule.violations.length && ` (the first ${rule.violations.length} are kept)`,
          number > 1 && renderRuleLink({ ...selection, violation: number - 1 }, "Previous violation"),
          number < rule.violations.length && renderRuleLink({ ...selection, violation: number + 1 }, "Next violation")),
        renderViolationCalls(violation)));
  }

  function renderViolationCalls(violation) {
    const [offendingId, ...relatedIds] = listViolationCallIds(violation, result);
    const related = relatedIds.filter((id) => id !== offendingId);
    const ids = [...related.slice(-MAX_RELATED_CALLS), offendingId].filter(Boolean);
    if (!ids.length) {
      return renderMuted(violation.callId !== undefined && result.warningCodes.includes("Stale")
        ? "The calls have no unique ids and the session has changed, so they can be shown only after its next analysis."
        : "The violation names no call.");
    }
    const container = el("div", {}, renderMuted("Loading the calls…"));
    const fetchText = (call, params) => source.callText(result.sessionId, { call, limit: INITIAL_TEXT_LENGTH, ...params });
    const loadCalls = () => Promise.all(ids.map((id) => fetchText(id))).then((texts) => {
      const offending = texts.find(({ call }) => call.id === offendingId)?.call;
      const describeRole = (call) => {
        if (call === offending) return "Offending call";
        return offending ? `${call.position < offending.position ? "Earlier" : "Later"} call` : "Counted call";
      };
      replaceContent(container,
        el("div", { class: "violation-calls" }, texts.sort((a, b) => a.call.position - b.call.position).map((text) =>
          el("article", { class: text.call === offending ? "call-text offending" : "call-text", "aria-label": describeRole(text.call), tabindex: 0 },
            el("p", { class: "title" }, el("strong", {}, describeRole(text.call)), renderCallLink(text.call.id, "Show in the timeline")),
            renderCallSummary(text.call, result.counts.seconds !== null),
            renderCallParts(text, [], (params) => fetchText(text.call.id, params))))),
        related.length > MAX_RELATED_CALLS && renderMuted(`The last ${MAX_RELATED_CALLS} of ${related.length} related calls are shown.`));
    }).catch((error) => replaceContent(container, renderLoadError(error, loadCalls), renderMuted(`Call ids: ${ids.join(", ")}`)));
    loadCalls();
    return container;
  }

  function focus() {
    const target = node.querySelector("[aria-current]") ?? node.querySelector("h2");
    target.scrollIntoView();
    target.focus({ preventScroll: true });
  }

  show();
  return { node, show, focus };
}

// Returns the same as `Violation.list_call_ids`.
function listViolationCallIds({ spanId, relatedSpanIds, callId, relatedCallIds = [] }, { warningCodes }) {
  if (callId === undefined) return [spanId, ...relatedSpanIds];
  return warningCodes.includes("Stale") ? [""] : [callId, ...relatedCallIds];
}

// With --no-content, the message is a placeholder in parentheses.
const describeViolation = ({ message, cause }) =>
  (message.startsWith("(") ? VIOLATION_DESCRIPTIONS[cause] : `${message[0].toUpperCase()}${message.slice(1)}.`);

function describeRuleStatus({ status, reason, triggerCount, nearestEvent }) {
  if (status === "unknown") return `It cannot be checked, because ${reason}.`;
  if (triggerCount) return `Checked on ${pluralize(triggerCount, "event")}.`;
  const hint = status === "not-applicable" && nearestEvent?.similarity >= MIN_NAME_SIMILARITY ? ` The most similar is \`${nearestEvent.name}\`.` : "";
  return `No event triggered it.${hint}`;
}
