// The detail pane, with the input and output of one call.

const INITIAL_TEXT_LENGTH = 8000;
const TEXT_PAGE_LENGTH = 100000;
const CALL_KINDS = { turn: "Turn", model: "Model call", tool: "Tool call" };
// To reach a quote, a text is loaded up to this length without a click.
const MAX_AUTOLOAD_LENGTH = 1000000;

function renderCallSummary(call, hasTimes) {
  const usage = call.subtotal ?? call;
  const tokens = [
    usage.inputTokens !== null && `${pluralize(usage.inputTokens, "token")} in`,
    usage.cacheReadTokens && `${formatInteger(usage.cacheReadTokens)} read from the cache`,
    usage.cacheWriteTokens && `${formatInteger(usage.cacheWriteTokens)} written to the cache`,
    usage.outputTokens !== null && `${formatInteger(usage.outputTokens)} out`,
  ];
  const facts = [
    CALL_KINDS[call.kind],
    call.callee && call.name,
    hasTimes && call.start !== null && `at ${formatElapsed(call.start)}`,
    call.seconds && `took ${formatDuration(call.seconds)}`,
    tokens.filter(Boolean).join(", "),
    usage.dollars !== null && formatUsd(usage.dollars),
  ];
  return [el("h3", {}, renderCallHeading(call)), renderMuted(facts.filter(Boolean).join(" · "), " · ", el("code", {}, call.id))];
}

// Marks `quotes` in the text. `fetchText(params)` fetches more of this call's text.
function renderCallParts({ call, parts }, quotes, fetchText) {
  // For a model call, show the output first.
  return (call.kind === "model" ? parts.toReversed() : parts).map((part) => renderTextPart(part, quotes, fetchText));
}

// Extends each of `parts` until one contains a quote.
async function loadUntilQuote(parts, quotes, fetchText) {
  const pattern = buildQuotePattern(quotes);
  const isIncomplete = ({ nextOffset }) => nextOffset !== null && nextOffset < MAX_AUTOLOAD_LENGTH;
  while (pattern && !parts.some(({ text }) => pattern.test(text ?? "")) && parts.some(isIncomplete)) {
    await Promise.all(parts.filter(isIncomplete).map((part) => extendTextPart(part, fetchText)));
  }
}

async function extendTextPart(part, fetchText) {
  const [next] = (await fetchText({ part: part.part, offset: part.nextOffset, limit: TEXT_PAGE_LENGTH })).parts;
  Object.assign(part, { text: part.text + next.text, nextOffset: next.nextOffset });
}

function renderTextPart(part, quotes, fetchText) {
  if (!part.text) return [el("h4", {}, part.title), renderMuted(part.text === null ? "Not recorded." : "Empty.")];
  const body = el("pre", { tabindex: -1 });
  const more = el("button", { type: "button", onclick: showMore });
  const drawText = () => {
    replaceContent(body, highlightQuotes(part.text, quotes));
    more.hidden = part.nextOffset === null;
    more.textContent = `Show more (${pluralize(part.length - part.nextOffset, "character")} left)`;
  };
  let busy = false;
  async function showMore() {
    if (busy) return;
    busy = true;
    try {
      await extendTextPart(part, fetchText);
      if (part.nextOffset === null) body.focus({ preventScroll: true });
      drawText();
    } catch (error) {
      more.textContent = `Try again: ${error.message}`;
    }
    busy = false;
  }
  drawText();
  return [el("h4", {}, part.title), body, more];
}

// The conversation is withheld, has expired, or is too large.
const isContentUnavailable = (error) => [403, 410, 422].includes(error.status);

function renderLoadError(error, onRetry, label = "Try again") {
  const message = error.message.replace(/\.?$/, ". ");
  if (isContentUnavailable(error)) return renderMuted("The conversation is not shown: ", message);
  return el("p", { class: "bad", role: "alert" }, "This cannot be shown: ", message,
    el("button", { type: "button", class: "link", onclick: () => onRetry() }, label));
}

const escapePattern = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

// Quotes have normalized whitespace, and a truncated one ends in an ellipsis.
function buildQuotePattern(quotes) {
  const patterns = quotes.map((quote) => quote.replace(/…$/, "").split(" ").filter(Boolean).map(escapePattern).join("\\s+")).filter(Boolean);
  return patterns.length ? new RegExp(`(${patterns.join("|")})`, "i") : null;
}

function highlightQuotes(text, quotes) {
  const pattern = buildQuotePattern(quotes);
  return pattern ? text.split(pattern).map((segment, index) => (index % 2 ? el("mark", {}, segment) : segment)) : text;
}
