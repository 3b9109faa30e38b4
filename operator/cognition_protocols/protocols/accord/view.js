// ACCORD's session view: phases, terms, and the contract's validity and cost.

const TERM_VERDICTS = {
  justified: ["good", "✓ locked, and contested"],
  over_selected: ["muted", "○ locked, though not contested"],
  under_selected: ["bad", "✗ contested, and missed"],
};

function renderDetails(details, finished) {
  const phases = details.phases.map(({ name, status }) =>
    [`accord/phase/${name}`, name, status === "reached" ? "done" : status]);
  return [
    renderPhaseList("Phases", phases),
    renderTermTable(details),
    el("div", { class: "columns wide" }, renderContractFindings(details.contract, finished), renderContractCost(details, finished)),
  ];
}

function renderTermTable({ terms, termCount, similarityThreshold }) {
  if (!terms.length) return null;
  const rows = terms.map((term) => {
    const [style, label] = TERM_VERDICTS[term.verdict];
    const definitions = term.definitions.map(({ agent, text }) => [agent, text]);
    if (term.agreedDefinition) definitions.unshift(["agreed", term.agreedDefinition]);
    return [
      renderEvidenceLink(`accord/term/${term.term}`, term.term),
      el("span", { class: `nowrap ${style}` }, label),
      definitions.map(([author, text]) => el("div", {}, el("span", { class: "muted" }, `${author}: `), text)),
      renderNumberCell(term.similarity.toFixed(2)),
      renderNumberCell(term.usesAfterLock ?? "–"),
    ];
  });
  const numbers = ["Similarity", "Uses after lock"].map((title) => renderNumberCell(title, "th"));
  return renderPanel("Terms", renderStackedTable(["Term", "Verdict", "Definitions", ...numbers], rows),
    renderMuted(`A term is contested when its definitions are less than ${similarityThreshold} alike.`,
      termCount > terms.length && ` ${formatInteger(termCount - terms.length)} more are not shown.`));
}

// Keyed by whether a contract was locked, or null if that is unknown.
const NO_CONTRACT = new Map([
  [true, "A contract was locked, but the recording does not show it in full."],
  [false, "No contract was locked."],
  [null, "The recording does not show whether a contract was locked."],
]);

function renderContractFindings(contract, locked) {
  if (!contract) return renderPanel("Contract", renderMuted(NO_CONTRACT.get(locked), " ", renderCallCountLink("accord/contract")));
  const counts = `${pluralize(contract.errorCount, "error")}, ${pluralize(contract.warningCount, "warning")}`;
  return renderPanel("Contract",
    el("p", { class: contract.valid ? "good" : "bad" }, `${contract.valid ? "✓ Valid" : "✗ Invalid"}: ${counts} `, renderCallCountLink("accord/contract")),
    renderList([...contract.errors.map((text) => `Error: ${text}`), ...contract.warnings.map((text) => `Warning: ${text}`)]));
}

function formatTokenShare({ share, overlapsConcord }) {
  if (share === null) return ". They overlap those of CONCORD.";
  return `${overlapsConcord ? ". Apart from those of CONCORD, that is" : ","} ${formatQuantity(share, "share")} of the session.`;
}

function renderContractCost({ tokens, overhead }, locked) {
  return renderPanel("Cost and overhead",
    tokens
      ? el("p", {}, locked ? "Reaching the lock" : "With no lock to end the run, all that followed its start",
        ` took ${pluralize(tokens.prompt + tokens.completion, "token")} in ${pluralize(tokens.calls, "model call")}`,
        formatTokenShare(tokens), " ", renderCallCountLink("accord/metric/AccordProtocolPromptTokens"))
      : renderMuted("The session does not show the run's tokens."),
    overhead
      ? el("p", {}, `Copies of the contract took about ${pluralize(overhead.tokens, "token")} in `,
        `${pluralize(overhead.calls, "prompt")}, ${formatQuantity(overhead.share, "share")} of those prompts. `,
        renderCallCountLink("accord/metric/AccordContractOverheadTokens"))
      : renderMuted("The recorded prompts do not show what carrying the contract cost."));
}
