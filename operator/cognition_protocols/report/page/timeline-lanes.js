// The timeline's lane diagram, which gives each agent a lane and a colour.

const LANE_COLOURS = 8;
const STRIP_CLASSES = { "-": "within", a: "turn", m: "model", t: "tool", x: "failed" };
const PHASE_STATES = {
  done: ["good", "✓", ""],
  failed: ["bad", "✗", ", failed"],
  unfinished: ["bad", "✗", ", not finished"],
  unknown: ["warn", "?", ", not recorded"],
  not_run: ["muted", "–", ", not run"],
};

const findLaneIndex = (page, agent) => page.lanes.findIndex((lane) => lane.agent === agent);
const getLaneStyle = (lane) => `--lane:var(--${lane < 0 ? "muted" : `lane-${lane % LANE_COLOURS}`})`;
const formatPhaseTitle = ({ protocol, title, status }) => `${protocol.toUpperCase()}: ${title}${PHASE_STATES[status][2]}`;
const getRangeStyle = (from, to, total) => `left:${(from / total) * 100}%;width:${((to - from) / total) * 100}%`;

// The diagram is mouse-only. Keyboard users reach the same calls through the filters and the list.
// `onColumn(filter)` receives the timeline parameters that select the clicked call.
function renderLanes(page, { onPhase, onColumn }) {
  const renderRow = (name, style, track) => el("div", { class: "lane", style }, el("bdi", { title: name }, name), track);
  const nonEmptyPhases = page.phases.filter((phase) => phase.count);
  const getPhaseNumber = (phase) => nonEmptyPhases.indexOf(phase) + 1;
  const bands = [...Map.groupBy(nonEmptyPhases, (phase) => phase.protocol)].map(([protocol, phases]) =>
    renderRow(protocol.toUpperCase(), "", el("div", { class: "bands" }, phases.map((phase) =>
      el("span", {
        class: "band", "data-status": phase.status, title: formatPhaseTitle(phase), "data-phase": phase.key,
        style: getRangeStyle(phase.first, phase.last + 1, page.callCount), onclick: () => onPhase(phase.key),
      }, el("b", {}, getPhaseNumber(phase)), el("span", {}, phase.title))))));

  // A column may hold several calls, so a click on a failure's mark also passes `only`.
  function renderStrip(strip, filter, only) {
    const toPosition = (column) => Math.ceil((column * page.callCount) / strip.length);
    const marks = [...strip.matchAll(/-+|[amtx]/g)].map(({ 0: run, index }) =>
      el("i", { class: STRIP_CLASSES[run[0]], "data-column": index, style: getRangeStyle(index, index + run.length, strip.length) }));
    const onclick = ({ target, currentTarget, clientX }) => {
      if (target.matches(".failed")) return onColumn({ ...filter, only, position: toPosition(target.dataset.column) });
      const { left, width } = currentTarget.getBoundingClientRect();
      return onColumn({ ...filter, position: toPosition(Math.max(Math.floor(((clientX - left) / width) * strip.length), 0)) });
    };
    return el("div", { class: "strip", onclick }, marks);
  }
  const lanes = page.lanes.map(({ agent, strip }, lane) => renderRow(agent, getLaneStyle(lane), renderStrip(strip, { agent }, "failures")));
  const description = page.lanes.map((lane) =>
    `${lane.agent}: ${pluralize(lane.modelCalls, "model call")}, ${pluralize(lane.toolCalls, "tool call")}`);
  return [
    el("div", { class: "lanes", role: "img", "aria-label": `The agents' lanes. ${description.join("; ")}` },
      bands, lanes,
      page.violationStrip && renderRow("Violations", "--lane:var(--bad)", renderStrip(page.violationStrip, { only: "violations" }, "violations")),
      el("div", { class: "overlay" })),
    // A narrow screen has room only for the number in each band.
    el("p", { class: "phase-key" }, nonEmptyPhases.map((phase) =>
      el("button", { type: "button", onclick: () => onPhase(phase.key) }, el("b", {}, getPhaseNumber(phase)), ` ${phase.title}`))),
  ];
}

// Shades the listed calls, and draws a line at the selected call.
function highlightLanes(map, page, { about, filtered, position }) {
  const columns = page.lanes[0].strip.length;
  const toColumn = (callIndex) => Math.floor((callIndex * columns) / page.callCount);
  const renderBox = (kind, column) => el("i", { class: kind, style: getRangeStyle(column, column + 1, columns) });
  const listedColumns = filtered || page.total > page.calls.length ? page.calls.map((call) => toColumn(call.position)) : [];
  replaceContent(map.querySelector(".overlay"),
    [...new Set(listedColumns)].map((column) => renderBox("listed", column)),
    position !== undefined && renderBox("needle", toColumn(position)));
  for (const band of map.querySelectorAll(".band")) band.classList.toggle("chosen", band.dataset.phase === about);
}

const renderLaneLegend = () => el("p", { class: "key muted", "aria-hidden": true },
  [["turn", "turn begins"], ["model", "model call"], ["tool", "tool call"], ["failed", "failed"]].map(([kind, description]) =>
    el("span", {}, el("i", { class: `dot ${kind}` }), description)),
  el("span", {}, "In order, not to scale."),
  el("span", { class: "shortcuts" }, [["↑ ↓", "step"], ["n", "next problem"], ["p", "previous"], ["/", "search"]]
    .map(([key, action]) => [el("kbd", {}, key), ` ${action} `])));
