// A session's timeline. The URL hash stores its state:
//
//   about  the key of a finding or a phase, to list only its calls
//   agent  to list only that agent's calls
//   only   problems, failures, violations or messages
//   q      text to search for in the whole session
//   call   the id of the selected call

const CALLS_PER_PAGE = 100;
// A session with more calls renders them first, and loads its phases and links afterwards.
const LAZY_TRACE_THRESHOLD = 1000;
// The number of calls that it renders first. They fill the list, and take less time to lay out than a page.
const UNTRACED_CALL_COUNT = 25;
const CALL_SEARCH_DELAY_MS = 250;
const NO_CALL_FILTERS = { about: null, agent: null, only: null, q: null };
const CALL_FILTER_TITLES = new Map([
  ["problems", "Failures and violations"],
  ["failures", "Failures"],
  ["violations", "Violations"],
  ["messages", "User messages"],
]);

// The function that handles the shortcuts of the session's timeline.
let onTimelineShortcut = null;
addEventListener("keydown", (event) => {
  if (byId("session").hidden || event.altKey || event.ctrlKey || event.metaKey || event.target.matches("input, select, textarea")) return;
  onTimelineShortcut?.(event);
});

// `onLoad(page)` is called for each fetched page, and `onError(error)` if fetching fails.
// `renderViolations(call)` renders the call's violations.
function createTimelineView({ sessionId, counts }, { onLoad, onError, renderViolations }) {
  const notice = el("div", { role: "status" }, renderMuted("Loading the calls…"));
  const [overview, selectionNotice] = ["overview", "chosen"].map((name) => el("div", { class: `timeline-${name}` }));
  const search = el("input", { type: "search", maxlength: 200, "aria-label": "Search the calls", placeholder: "Search the calls", oninput: onSearchInput });
  const selects = el("div", { class: "selects" });
  const problemButton = el("button", { type: "button", onclick: () => moveToProblem(1) });
  const filters = el("div", { class: "timeline-filters", hidden: "" }, search, selects, problemButton);
  const calls = el("ol", { class: "calls", "aria-label": "Calls", onkeydown: onKey });
  const pager = el("div", { class: "pager" });
  const detailPane = el("div", { class: "reader call-text", role: "region", "aria-label": "The chosen call", tabindex: 0, hidden: "", onkeydown: onEscape });
  const callList = el("div", { class: "call-list" }, renderCallColumnHeadings(), calls, pager);
  const panes = el("div", { class: "panes", hidden: "" }, callList, detailPane);
  const node = el("section", { class: "card timeline", id: "timeline" },
    el("div", { class: "title" }, el("h2", { tabindex: -1 }, "Timeline"), filters), notice, overview, selectionNotice, panes);

  let page = null;
  let pageFilter = null;
  let latestActionId = 0;
  let recorded = false;
  let searchTimer = null;

  const getFilter = () => Object.fromEntries(Object.keys(NO_CALL_FILTERS).map((name) => [name, parseLocation().params.get(name)]));
  const getSelectedId = () => parseLocation().params.get("call");
  const omitNulls = (params) => Object.fromEntries(Object.entries(params).filter(([, value]) => value !== null && value !== undefined));
  const fetchPage = (params) => source.timeline(sessionId, omitNulls({ limit: CALLS_PER_PAGE, nested: true, ...params }));
  const fetchText = (params) => source.callText(sessionId, { limit: INITIAL_TEXT_LENGTH, recorded, ...params });
  const findRow = (id) => [...calls.querySelectorAll(".call")].find((row) => row.dataset.call === id);
  const isCurrentSession = () => parseLocation().id === sessionId.toWellFormed();

  // Runs a user action, passing it a function that returns whether a newer action has superseded it.
  async function runAction(action) {
    const actionId = ++latestActionId;
    try {
      await action(() => actionId !== latestActionId || !isCurrentSession());
    } catch (error) {
      if (actionId === latestActionId) showError(error);
    }
  }

  function showError(error) {
    replaceContent(notice, [400, 404].includes(error.status)
      ? renderLoadError(error, () => choose({ ...NO_CALL_FILTERS, call: null }), "Show all calls")
      : renderLoadError(error, show));
    detailPane.hidden = true;
    if (isContentUnavailable(error)) for (const part of [filters, overview, selectionNotice, panes]) part.hidden = true;
    onError(error);
  }

  // Renders the selection in the URL hash.
  const show = (cursor) => runAction(async (isStale) => {
    const [filter, call] = [getFilter(), getSelectedId()];
    if (cursor !== undefined || JSON.stringify(filter) !== pageFilter || !page.traced || (call && !findRow(call))) {
      const trace = Boolean(page || call) || counts.llmCalls + counts.toolCalls < LAZY_TRACE_THRESHOLD;
      const limit = trace ? CALLS_PER_PAGE : UNTRACED_CALL_COUNT;
      const fetched = await fetchPage({ ...filter, trace, limit, cursor, around: cursor === undefined ? call : null });
      if (isStale()) return;
      const isFirst = !page?.traced;
      [page, pageFilter] = [fetched, JSON.stringify(filter)];
      if (isFirst) drawOutline();
      drawCalls(filter, isFirst);
      onLoad(page);
    }
    replaceContent(notice, page.notes.map((note) => renderMuted(note)), !page.callCount && renderMuted("The session has no recorded call."));
    if (!page.callCount) return;
    if (page.traced) return showCall(call, filter, isStale);
    markRow(call);
    show(cursor);
  });

  async function showCall(id, { about, q }, isStale) {
    const listed = page.calls.find((call) => call.id === id);
    const highlight = (call) => highlightLanes(overview, page, { about, filtered: page.total < page.callCount, position: call?.position });
    detailPane.hidden = !id;
    if (id) drawDetailPane(listed, renderMuted("Loading…"));
    markRow(id);
    highlight(listed);
    if (!id) return;
    const quotes = listed?.quotes ?? [];
    const marked = q ? [...quotes, q] : quotes;
    const fetchMore = (params) => fetchText({ call: id, ...params });
    try {
      const text = await fetchMore();
      await loadUntilQuote(text.parts, marked, fetchMore);
      if (isStale()) return;
      drawDetailPane(text.call, quotes.map((quote) => el("blockquote", {}, quote)), renderCallParts(text, marked, fetchMore));
      highlight(text.call);
    } catch (error) {
      if (!isStale()) drawDetailPane(listed, renderLoadError(error, show));
    }
    if (!isStale()) reveal();
  }

  function choose(changes, { push = true } = {}) {
    saveParams(changes, { push });
    return show();
  }

  function onSearchInput() {
    clearTimeout(searchTimer);
    searchTimer = setTimeout(() => {
      searchTimer = null;
      if (node.isConnected && isCurrentSession()) choose({ q: search.value.trim(), call: null }, { push: !getFilter().q });
    }, CALL_SEARCH_DELAY_MS);
  }

  function drawOutline() {
    if (!page.callCount) return;
    const renderSelect = (name, label, any, options) =>
      el("select", { name, "aria-label": label, onchange: ({ target }) => choose({ [name]: target.value, call: null }) },
        [["", any], ...options].map(([value, text]) => el("option", { value }, text)));
    const phases = page.phases.filter((phase) => phase.count).map((phase) => [phase.key, formatPhaseTitle(phase)]);
    replaceContent(selects,
      renderSelect("only", "Kind of call", "All calls", CALL_FILTER_TITLES),
      phases.length > 0 && renderSelect("about", "Phase", "All phases", phases),
      page.lanes.length > 1 && renderSelect("agent", "Agent", "All agents", page.lanes.map(({ agent }) => [agent, agent])));
    Object.assign(problemButton, { hidden: !page.problemCount, textContent: `Next problem (${formatInteger(page.problemCount)})` });
    const onColumn = (filter) => runAction(async (isStale) => {
      const [call] = (await fetchPage({ ...filter, nested: false, limit: 1 })).calls;
      if (!isStale()) await choose({ ...NO_CALL_FILTERS, call: call.id });
    });
    replaceContent(overview, renderLanes(page, { onPhase: (about) => choose({ about, call: null }), onColumn }), renderLaneLegend());
    callList.classList.toggle("has-usage", counts.inputTokens !== null);
    callList.classList.toggle("has-times", page.longestSeconds !== null);
    filters.hidden = panes.hidden = false;
  }

  function drawCalls(filter, inPlace) {
    const { about, agent, only, q } = filter;
    for (const select of filters.querySelectorAll("select")) {
      select.value = filter[select.name] ?? "";
      select.selectedIndex = Math.max(select.selectedIndex, 0);
    }
    if (searchTimer === null && search.value.trim() !== (q ?? "")) search.value = q ?? "";
    const phase = page.phases.find(({ key }) => key === about);
    const titles = [
      phase ? formatPhaseTitle(phase) : page.links.find(({ key }) => key === about)?.title,
      CALL_FILTER_TITLES.get(only), agent && `Calls of ${agent}`, q && `“${q}”`,
    ].filter(Boolean);
    replaceContent(selectionNotice, titles.length > 0 && el("p", { class: "notice", role: "status" },
      el("strong", {}, titles.join(" · ")), `: ${formatInteger(page.total)} of ${pluralize(page.callCount, "call")}. `,
      el("button", { type: "button", class: "link", onclick: () => choose(NO_CALL_FILTERS).then(focus) }, "Show all calls")));
    const focusedId = calls.contains(document.activeElement) && document.activeElement.dataset.call;
    replaceContent(calls, renderCallRows(page, q, ({ id }) => ({
      href: buildUpdatedHash({ call: id }), "data-call": id,
      onclick: onPlainClick(async (event) => {
        const shown = choose({ call: id }, { push: !getSelectedId() });
        revealPanes();
        await shown;
        // `detail` is 0 if the keyboard triggered the click.
        if (!event.detail) detailPane.focus({ preventScroll: true });
      }),
    })), !page.total && el("li", {}, renderMuted("No call matches.")));
    if (!inPlace) calls.scrollTop = 0;
    if (focusedId) (findRow(focusedId) ?? calls.querySelector(".call"))?.focus({ preventScroll: true });
    const renderPageButton = (label, offset, isEnabled) => el("button", {
      type: "button", "aria-disabled": !isEnabled && "true",
      onclick: () => isEnabled && show(String(offset)).then(() => calls.querySelector('[tabindex="0"]')?.focus({ preventScroll: true })),
    }, label);
    pager.hidden = page.total <= CALLS_PER_PAGE;
    replaceContent(pager,
      renderPageButton("Earlier", Math.max(page.offset - CALLS_PER_PAGE, 0), page.offset > 0),
      el("span", { class: "muted" },
        `${formatInteger(page.offset + 1)} to ${formatInteger(page.offset + page.calls.length)} of ${formatInteger(page.total)}`),
      renderPageButton("Later", page.nextCursor, page.nextCursor !== null));
  }

  // Uses a roving tabindex, so that the list is a single tab stop.
  function markRow(id) {
    const rows = [...calls.querySelectorAll(".call")];
    const [current, focused] = [findRow(id), rows.find((row) => row === document.activeElement)];
    for (const row of rows) {
      row.tabIndex = row === (current ?? focused ?? rows[0]) ? 0 : -1;
      row.ariaCurrent = row === current ? "true" : null;
    }
    if (current && focused) current.focus({ preventScroll: true });
    reveal();
  }

  // Scrolls the list and the text, but never the page.
  function reveal() {
    const row = calls.querySelector("[aria-current]") ?? calls.querySelector(":focus");
    for (const [box, inner] of [[calls, row], [detailPane, detailPane.querySelector("mark")]]) {
      if (!inner) continue;
      const [outer, rect] = [box.getBoundingClientRect(), inner.getBoundingClientRect()];
      if (rect.top < outer.top || rect.bottom > outer.bottom) box.scrollTop += rect.top - outer.top - Math.max(outer.height - rect.height, 0) / 2;
    }
  }

  const revealPanes = () => panes.scrollIntoView({ block: "nearest" });

  // `call` is undefined until it is loaded, if it is on another page of the list.
  function drawDetailPane(call, ...content) {
    const focused = detailPane.contains(document.activeElement) && document.activeElement;
    const button = (id, label, onclick, more) => el("button", { id, type: "button", onclick, ...more }, label);
    const toggle = () => {
      recorded = !recorded;
      show();
    };
    detailPane.style.cssText = getLaneStyle(findLaneIndex(page, call?.agent));
    replaceContent(detailPane,
      el("div", { class: "actions" },
        button("call-previous", "↑", () => moveBy(-1), { "aria-label": "Previous call" }),
        button("call-next", "↓", () => moveBy(1), { "aria-label": "Next call" }),
        source.live && button("call-recorded", "As recorded", toggle, { "aria-pressed": String(recorded) }),
        button("call-close", "Close", close)),
      call && [renderCallSummary(call, page.longestSeconds !== null), renderViolations(call)], content);
    detailPane.scrollTop = 0;
    if (focused) (byId(focused.id) ?? detailPane).focus({ preventScroll: true });
  }

  function close() {
    (findRow(getSelectedId()) ?? calls.querySelector(":focus") ?? calls.querySelector(".call"))?.focus({ preventScroll: true });
    return choose({ call: null }, { push: false }).then(revealPanes);
  }

  // Moves the selection by `by` calls from the call `from`, which may be on another page.
  const moveBy = (by, from = getSelectedId()) => runAction(async (isStale) => {
    const index = page.calls.findIndex((call) => call.id === from);
    const start = index < 0 ? (await fetchPage({ ...getFilter(), around: from, limit: 1 })).offset : page.offset + index;
    await selectIndex(start + by, isStale);
  });

  const moveTo = (index) => runAction((isStale) => selectIndex(index, isStale));

  async function selectIndex(requestedIndex, isStale) {
    const index = Math.min(Math.max(requestedIndex, 0), page.total - 1);
    if (index < 0) return;
    const call = page.calls[index - page.offset] ?? (await fetchPage({ ...getFilter(), cursor: String(index), limit: 1 })).calls[0];
    if (isStale()) return;
    await choose({ call: call.id }, { push: !getSelectedId() });
    revealPanes();
  }

  // Selects the next failure or violation of the whole session, or the previous one if `direction` is -1. It wraps around.
  const moveToProblem = (direction) => page?.problemCount && runAction(async (isStale) => {
    const current = getSelectedId();
    const fetchProblem = (params) => fetchPage({ only: "problems", limit: 1, ...params });
    const { offset, total } = current ? await fetchProblem({ after: current }) : { offset: 0, total: page.problemCount };
    const fetchAt = async (index) => (await fetchProblem({ cursor: String((index + total) % total) })).calls[0];
    let call = await fetchAt(direction > 0 ? offset : offset - 1);
    if (direction < 0 && call.id === current) call = await fetchAt(offset - 2);
    if (isStale()) return;
    await choose({ ...NO_CALL_FILTERS, only: getFilter().only === "problems" ? "problems" : null, call: call.id }, { push: !current });
    if (document.activeElement !== problemButton) findRow(call.id)?.focus({ preventScroll: true });
    revealPanes();
  });

  function runShortcut(event, shortcuts) {
    if (!Object.hasOwn(shortcuts, event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    shortcuts[event.key]();
  }

  function onKey(event) {
    const from = event.target.dataset.call;
    const step = from === getSelectedId() ? 1 : 0;
    runShortcut(event, {
      ArrowDown: () => moveBy(step, from),
      ArrowUp: () => moveBy(-step, from),
      Home: () => moveTo(0),
      End: () => moveTo(page.total - 1),
      Escape: close,
    });
  }

  function onEscape(event) {
    runShortcut(event, { Escape: close });
  }

  function focus() {
    node.scrollIntoView();
    if (!detailPane.hidden) revealPanes();
    reveal();
    (calls.querySelector("[aria-current]") ?? node.querySelector("h2")).focus({ preventScroll: true });
  }

  onTimelineShortcut = (event) => runShortcut(event, { n: () => moveToProblem(1), p: () => moveToProblem(-1), "/": () => search.focus() });
  return { node, show, choose, focus, reveal };
}

// Wraps `handle` so that clicks with a modifier key, such as for a new tab, keep their default action.
function onPlainClick(handle) {
  return (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    handle(event);
  };
}
