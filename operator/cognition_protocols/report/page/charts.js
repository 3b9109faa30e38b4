// Charts in the page's theme. They render lazily on scroll, so that filtering stays fast, and each has
// a text alternative.

const getColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
// Plotly interprets a subset of HTML in labels.
const escapeLabel = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

const figures = new WeakMap();
const chartObserver = new IntersectionObserver(async (entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    chartObserver.unobserve(target);
    await loadPlotly();
    if (target.isConnected) Plotly.newPlot(target, ...figures.get(target), { displayModeBar: false, responsive: true });
  }
}, { rootMargin: "400px" });

// The exported file embeds Plotly. The live page loads it when the first chart becomes visible.
let plotlyLoaded;
function loadPlotly() {
  return window.Plotly ?? (plotlyLoaded ??= new Promise((onload) =>
    document.head.append(el("script", { src: document.documentElement.dataset.plotly, onload }))));
}

function createChart(label, height, traces, { xaxis, yaxis, ...layout } = {}) {
  const node = el("div", { class: "chart", role: "img", "aria-label": label, style: `height:${height}px` });
  const axis = { gridcolor: getColour("line"), zeroline: false, automargin: true, fixedrange: true };
  figures.set(node, [
    traces.map((trace) => ({ marker: { color: getColour("accent") }, ...trace })),
    {
      height,
      margin: { l: 4, r: 12, t: 8, b: 4 },
      font: { color: getColour("muted"), family: "system-ui, sans-serif", size: 11 },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      showlegend: false,
      bargap: 0.12,
      xaxis: { ...axis, ...xaxis },
      yaxis: { ...axis, ...yaxis },
      ...layout,
    },
  ]);
  chartObserver.observe(node);
  return node;
}

function replaceContent(container, ...children) {
  for (const oldChart of container.querySelectorAll(".chart")) {
    chartObserver.unobserve(oldChart);
    window.Plotly?.purge(oldChart);
  }
  container.replaceChildren(...el("div", {}, children).childNodes);
}

const getAxisOptions = (unit) =>
  (unit === "share" || unit === "boolean" ? { tickformat: ".0%", range: [-0.05, 1.08] } : {});
const buildAxisTitle = (text) => ({ title: { text, standoff: 6, font: { size: 11 } } });
