// The rules, compare and skills views. Their content is HTML from templates that escape every value.

// How long to wait for the response, so that a fast one renders in one pass with the controls.
const RESPONSE_WAIT_MS = 200;

// The version of the server's sessions when the current view was requested, or null if unknown.
let renderedVersion = null;

// Templates mark links with data attributes, because their addresses depend on the current filters.
function parseViewHtml(html) {
  const { body } = new DOMParser().parseFromString(html, "text/html");
  for (const anchor of body.querySelectorAll("a[data-filter]")) {
    anchor.replaceWith(renderSessionsLink({ [anchor.dataset.filter]: anchor.dataset.value }, [...anchor.childNodes], anchor.className));
  }
  for (const anchor of body.querySelectorAll("a[data-session]")) {
    const { session, protocol, rule, cause, offender } = anchor.dataset;
    anchor.href = buildRuleHash(session, protocol, rule, { cause, offender });
  }
  for (const node of body.querySelectorAll("[data-inline-code]")) replaceContent(node, renderInlineCode(node.textContent));
  return [...body.childNodes];
}

// Returns a container that shows a progress notice until `request` resolves, which can be slow.
async function renderResponse(request, onResponse) {
  const container = el("div", {}, el("p", { class: "notice", role: "status" },
    "Working… This reads every matching session. A label or dates make it quicker."));
  const rendered = request.then((response) => {
    replaceContent(container, parseViewHtml(response.html));
    onResponse?.(response);
  }, (error) => replaceContent(container, el("p", { class: "notice", role: "alert" }, error.message)));
  await Promise.race([rendered, new Promise((resolve) => setTimeout(resolve, RESPONSE_WAIT_MS))]);
  return container;
}

function drawReportView({ view, params }, choices, ...children) {
  renderedVersion = choices.version ?? null;
  if (source.live) showFilters(choices, params);
  const hasUnappliedFilters = !source.live && FILTERS.some((name) => paramsByView.get("overview")?.has(name));
  replaceContent(byId(view),
    hasUnappliedFilters && el("p", { class: "notice" }, "This file has this view for all of its sessions, so your filters do not apply."),
    children);
}

async function loadReportView(route, signal) {
  const choices = await source.choices(signal);
  const content = await renderResponse(source[route.view](route.params, signal));
  return () => drawReportView(route, choices, content);
}

function renderSelect(title, name, options, value, resets = {}) {
  const select = el("select", { id: `choose-${name}`, onchange: () => navigate({ [name]: select.value, ...resets }) });
  setOptions(select, options, value ?? "");
  return el("label", {}, title, select);
}

const formatGroupingTitle = (key) =>
  (key.startsWith("activated.") ? `use of ${key.slice("activated.".length).toUpperCase()}` : key);

async function loadCompareView(route, signal) {
  const choices = await source.choices(signal);
  const { groupings, labels, reading } = choices;
  const params = new URLSearchParams(route.params);
  // A label that is filtered to one value has only one group.
  const by = params.get("by") || groupings.find((key) => !params.getAll("where").some((label) => hasSameKey(label, key)));
  params.set("by", by);
  const baseline = renderSelect("Baseline", "baseline", renderOption("", "default"), params.get("baseline"), { by });
  const content = by && await renderResponse(source.compare(params, signal), ({ groups }) =>
    setOptions(baseline.querySelector("select"), groups.map((name) => renderOption(name, name)), params.get("baseline") || (groups[0] ?? "")));
  const pairings = source.live ? labels.filter(({ key, count }) => count > 1 && key !== by).map(({ key }) => key) : [];
  return () => drawReportView(route, choices,
    by && el("div", { class: "fields" },
      renderSelect("Group by", "by", groupings.map((key) => renderOption(key, formatGroupingTitle(key))), by, { baseline: null, "pair-by": null }),
      source.live && [
        baseline,
        renderSelect("Pair by", "pair-by", [renderOption("", "no pairs"),
          [...pairings, ...(by === "path" ? ["sessionId"] : [])].map((key) => renderOption(key, key))], params.get("pair-by"), { by }),
      ]),
    content,
    !by && reading && renderMuted("The server is still reading sessions, and may find more to group by."),
    !by && el("p", { class: "notice" }, source.live
      ? "There is nothing to group by. No label has two values, and no protocol was used."
      : "This file holds no comparison. That takes 10 sessions, which differ in a label or in their use of a protocol."),
    !source.live && renderMuted("For other groups, baselines or pairs, run ", el("code", {}, "cognition-protocols compare"),
      " or ", el("code", {}, "cognition-protocols serve"), "."));
}
