// Data sources for the views: the exported file or the server. Both have this interface:
//
//   overview(params, signal)   totals and one page of rows; see totals.js
//   rows(params)          all rows that match the overview's filters
//   session(id)           { row, result, ruleDescriptions, canAnnotate }, where result is that of `--format json`
//   annotate(id, update)  adds scores to a session, if `canAnnotate`
//   timeline(id, params)  a page of the session's calls
//   callText(id, params)  the text of one call
//   choices()             the keys to group and filter sessions by
//   rules(params, signal), compare(params, signal), skills(params, signal)   { html }
//
// Only the server has `monitors()`, and `status(signal)`, whose `version` changes with the sessions.
//
// Each method rejects with an Error whose message is shown to the user. Server errors have a `status`
// and a `reason`.

async function decompressBlock(block) {
  const text = atob(block.textContent);
  const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function createEmbeddedSource() {
  const findBlocks = (kind) => [...document.querySelectorAll(`script.${kind}`)];
  const legend = readEmbeddedJson("legend");
  const rows = Promise.all(findBlocks("rows").map(decompressBlock)).then((batches) =>
    batches.flatMap((item, batch) => item.map((row, position) => ({ ...row, batch, position }))));

  async function findRow(id) {
    const row = (await rows).find((item) => item.id.toWellFormed() === id);
    if (!row) throw new Error(`This report holds no session “${id}”.`);
    return row;
  }
  async function readItem(kind, id) {
    const { batch, position } = await findRow(id);
    const block = findBlocks(kind)[batch];
    return block ? (await decompressBlock(block))[position] : null;
  }
  const views = readEmbeddedJson("views");
  const comparisons = new Map(views.comparisons);
  async function requireView(view, params) {
    if (!view || ["baseline", "pair-by", ...SHARED_FILTERS].some((name) => params.has(name))) {
      throw new Error("This file does not hold what the address asks for.");
    }
    return view;
  }
  return {
    live: false,
    choices: async () => ({ groupings: [...comparisons.keys()] }),
    compare: (params) => requireView(comparisons.get(params.get("by")), params),
    skills: (params) => requireView(views.skills, params),
    rules: (params) => requireView(views.rules, params),
    overview: async (params) => computeTotals(await rows, legend, params),
    rows: async (params) => sortRows((await rows).filter(buildRowFilter(legend, params)), legend, params),
    session: async (id) => ({ row: await findRow(id), result: await readItem("results", id), ruleDescriptions: views.ruleDescriptions }),
    ...createEmbeddedTimelines(async (kind, id) => findBlocks(kind)[(await rows).indexOf(await findRow(id))]),
  };
}

function createLiveSource() {
  // URLs are relative, so that a proxy can serve the page under any path.
  async function request(path, params, options) {
    const response = await fetch(`${path}?${new URLSearchParams(params)}`, options).catch(() => {
      throw new Error("The server does not answer.");
    });
    if (response.ok) return response.json();
    const problem = await response.json().catch(() => ({}));
    const message = problem.detail ?? `The server answered with status ${response.status}.`;
    throw Object.assign(new Error(message), { status: response.status, reason: problem.reason });
  }
  let hasSucceeded = false;
  async function get(path, params = {}, signal) {
    try {
      const body = await request(path, params, { signal });
      hasSucceeded = true;
      return body;
    } catch (error) {
      // The server answers a reload with the sign-in form, which then returns to this view. Requiring
      // an earlier success prevents a loop. A reload would also discard a note that is being typed.
      const hasDraft = [...document.querySelectorAll("#session:not([hidden]) form :is(input, textarea)")].some(({ value }) => value);
      if (error.status === 401 && hasSucceeded && !hasDraft) location.reload();
      throw error;
    }
  }
  return {
    live: true,
    status: (signal) => get("page/status", {}, signal),
    choices: (signal) => get("page/choices", {}, signal),
    monitors: () => get("api/v1/monitors"),
    rules: (params, signal) => get("page/rules", params, signal),
    compare: (params, signal) => get("page/compare", params, signal),
    skills: (params, signal) => get("page/skills", params, signal),
    overview: (params, signal) => get("page/overview", params, signal),
    rows: (params) => get("page/rows", params),
    session: (id) => get("page/session", { id }),
    annotate: (id, update) => request("api/v1/sessions/-/annotations", { session: id },
      { method: "PATCH", headers: { "Content-Type": "application/json" }, body: JSON.stringify(update) }),
    timeline: (id, params) => get("api/v1/sessions/-/timeline", { session: id, ...params }),
    callText: (id, params) => get("api/v1/sessions/-/timeline/text", { session: id, ...params }),
  };
}

const source = "live" in document.documentElement.dataset ? createLiveSource() : createEmbeddedSource();
