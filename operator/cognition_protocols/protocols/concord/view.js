// CONCORD's session view: scores, the worst-off agent in each round, and tokens by phase.

function renderDetails(details) {
  return [
    renderScoreGrid(details),
    el("div", { class: "columns wide" }, renderWorstOffChart(details), renderTokensByPhase(details)),
  ];
}

function renderScoreGrid({ agents, candidates, winner, threshold, moreAgents, moreCandidates }) {
  if (!candidates.length) return null;
  const cell = (id) => (score, index) => {
    if (score === null) return renderNumberCell("none");
    const below = threshold !== null && score < threshold;
    const tint = `color-mix(in srgb, var(--${below ? "bad" : "accent"}) ${below ? 14 : score * 26}%, transparent)`;
    return el("td", { class: "number", style: `background:${tint}` },
      renderEvidenceLink(`concord/score/${id}/${agents[index]}`, [below && "▼ ", score.toFixed(2)]));
  };
  const rows = candidates.map(({ id, text, scores }) => [
    renderEvidenceLink(`concord/candidate/${id}`, id === winner ? el("strong", {}, `${id} ★`) : id, { class: "nowrap" }),
    text,
    ...scores.map(cell(id)),
  ]);
  const more = moreAgents + moreCandidates > 0 &&
    ` ${pluralize(moreAgents, "agent")} and ${pluralize(moreCandidates, "candidate")} are not shown.`;
  return renderPanel("Satisfaction of each agent with each candidate",
    renderStackedTable(["Candidate", "Proposal", ...agents.map((agent) => renderNumberCell(agent, "th"))], rows, "grid"),
    renderMuted(winner && "★ the winner. ", threshold !== null && `▼ under the threshold of ${threshold}.`, more));
}

function renderWorstOffChart({ rounds, threshold }) {
  if (!rounds.length) return null;
  const x = rounds.map(({ round }) => (round ? `repair ${round}` : "seeds"));
  const y = rounds.map((round) => round.worstOff);
  const text = rounds.map((round) => `${escapeLabel(round.worstOffAgent)} ${round.worstOff.toFixed(2)}`);
  const description = rounds.map((round, index) => `${x[index]}: ${round.worstOffAgent} ${y[index]}`).join("; ");
  // Labels go on the side that faces away from the threshold's line.
  const textposition = y.map((value) => (value >= threshold ? "top center" : "bottom center"));
  const line = { mode: "lines+markers+text", x, y, text, textposition, hoverinfo: "skip" };
  const mark = {
    type: "line", xref: "paper", x0: 0, x1: 1, y0: threshold, y1: threshold,
    line: { dash: "dash", width: 1.5, color: getColour("muted") },
    label: { text: `threshold ${threshold}`, textposition: "start", yanchor: "bottom" },
  };
  return renderPanel("The worst-off agent, round by round", createChart(description, 220, [line], {
    xaxis: { type: "category", showgrid: false, range: [-0.5, rounds.length - 0.5] },
    yaxis: { range: [-0.15, 1.15], ...buildAxisTitle("satisfaction") },
    shapes: threshold === null ? [] : [mark],
  }));
}

function renderTokensByPhase({ tokensByPhase: tokens }) {
  if (!tokens) return null;
  const phases = Object.entries(tokens);
  const description = phases.map(([phase, count]) => `${phase}: ${formatInteger(count)}`).join("; ");
  const bars = {
    type: "bar", orientation: "h", hoverinfo: "skip", textposition: "outside", cliponaxis: false,
    y: phases.map(([phase]) => `${phase} `),
    x: phases.map(([, count]) => count),
    text: phases.map(([, count]) => formatInteger(count)),
  };
  return renderPanel("Tokens by phase", createChart(description, 220, [bars], {
    yaxis: { autorange: "reversed", showgrid: false },
    margin: { l: 4, r: 56, t: 8, b: 4 },
  }));
}
