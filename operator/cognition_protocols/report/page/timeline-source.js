// Serves the timelines of an exported file, with the same interface as the server.

const [MATCH_CONTEXT_LENGTH, MATCH_LENGTH] = [30, 160];
const CALL_FILTERS = new Map([
  ["problems", (call) => call.failed || call.violatedRules],
  ["failures", (call) => call.failed],
  ["violations", (call) => call.violatedRules],
  ["messages", (call) => call.userMessages],
]);

// `findBlock(kind, id)` returns the session's script block of class `kind`, if the file has one.
function createEmbeddedTimelines(findBlock) {
  const cache = new Map();
  function readBlock(kind, id) {
    if (cache.get(kind)?.id !== id) {
      cache.set(kind, { id, value: findBlock(kind, id).then((block) => block && decompressBlock(block)) });
    }
    return cache.get(kind).value;
  }
  async function loadTimeline(id) {
    const stored = await readBlock("timeline", id);
    if (stored && !stored.missing) return stored;
    const message = stored?.missing ?? "this file was written without it. Add --with-content to analyze or report";
    throw Object.assign(new Error(message), { status: 410, reason: stored?.reason });
  }
  function requireValue(value, description) {
    if (value) return value;
    throw Object.assign(new Error(`this session has no ${description}`), { status: 404 });
  }
  const findCall = (page, id) => requireValue(page.calls.find((call) => call.id === id), `call “${id}”`);

  async function searchCalls(id, calls, query) {
    const [texts, pattern] = [await readBlock("texts", id), new RegExp(escapePattern(query), "i")];
    return calls.flatMap((call) => {
      const text = [...Object.values(texts[call.position]).map(([, part]) => part), call.agent, call.name, call.id].join("\n");
      const index = text.search(pattern);
      const start = Math.max(index - MATCH_CONTEXT_LENGTH, 0);
      return index < 0 ? [] : { ...call, match: (start ? "…" : "") + text.slice(start, start + MATCH_LENGTH) };
    });
  }

  async function getTimelinePage(id, { about, agent, only, q, nested, after, around, position = 0, cursor, limit }) {
    const { page, behind: evidence } = await loadTimeline(id);
    const getRank = (call) => (nested ? call.nestedPosition : call.position);
    let matching = (about
      ? requireValue(new Map(evidence).get(about), `link or phase “${about}”`).map(([index, quotes]) => ({ ...page.calls[index], quotes }))
      : page.calls).filter((call) => (!agent || call.agent === agent) && (!only || requireValue(CALL_FILTERS.get(only), `filter “${only}”`)(call)));
    if (q) matching = await searchCalls(id, matching, q);
    matching.sort((a, b) => getRank(a) - getRank(b));
    const anchor = after || around ? findCall(page, after || around) : page.calls[position];
    const before = matching.filter((call) => !anchor || getRank(call) < getRank(anchor) + Boolean(after)).length;
    const index = Math.min(before, Math.max(matching.length - 1, 0));
    const offset = Number(cursor ?? (after ? before : index - (index % limit)));
    const nextCursor = offset + limit < matching.length ? String(offset + limit) : null;
    return { ...page, total: matching.length, offset, calls: matching.slice(offset, offset + limit), nextCursor };
  }

  async function getCallText(id, { call: callId, part, offset = 0, limit }) {
    const call = findCall((await loadTimeline(id)).page, callId);
    const texts = Object.entries((await readBlock("texts", id))[call.position]);
    const parts = texts.filter(([name]) => !part || name === part).map(([name, [title, text]]) => ({
      part: name, title, offset,
      text: text && text.slice(offset, offset + limit),
      length: text?.length ?? 0,
      nextOffset: offset + limit < text?.length ? offset + limit : null,
    }));
    return { call, parts };
  }
  return { timeline: getTimelinePage, callText: getCallText };
}
