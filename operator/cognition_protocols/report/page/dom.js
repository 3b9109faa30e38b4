// DOM helpers. Strings are inserted only as text nodes, so user data is never parsed as markup.

const byId = (id) => document.getElementById(id);

function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    // The content security policy blocks the style attribute, but allows the property.
    else if (name === "style") node.style.cssText = value;
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

const renderMuted = (...children) => el("p", { class: "muted" }, children);
const renderPanel = (title, ...children) => el("div", {}, el("h3", {}, title), children);
const renderList = (items) => el("ul", {}, items.map((item) => el("li", {}, item)));
const renderNumberCell = (text, tag = "td") => el(tag, { class: "number" }, text);

function renderTable(headings, rows, className = "") {
  const toCell = (tag) => (content) =>
    content instanceof HTMLTableCellElement ? content : el(tag, {}, content);
  return el("div", { class: "scroll" },
    el("table", { class: className },
      el("thead", {}, el("tr", {}, headings.map(toCell("th")))),
      el("tbody", {}, rows.map((row) => el("tr", {}, row.map(toCell("td")))))));
}

const formatInteger = (value) => Math.round(value).toLocaleString("en");
const pluralize = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatTime = (time) => new Date(time).toISOString().slice(0, 16).replace("T", " ");
const formatDay = (time) => formatTime(time).slice(0, 10);

function formatQuantity(value, unit) {
  if (unit === "boolean" && (value === 0 || value === 1)) return value ? "yes" : "no";
  if (unit === "share" || unit === "boolean") {
    // Never round to 0% or 100%.
    if (value > 0 && value < 0.01) return "<1%";
    return value > 0.99 && value < 1 ? ">99%" : `${Math.round(value * 100)}%`;
  }
  if (unit === "tokens") return `${formatInteger(value)} tokens`;
  return Math.abs(value) >= 1000 ? formatInteger(value) : String(Number(value.toPrecision(3)));
}

function formatUsd(dollars) {
  if (dollars === null) return "unknown";
  if (dollars > 0 && dollars < 0.0001) return "<$0.0001";
  const digits = dollars > 0 && dollars < 1 ? 4 : 2;
  return `$${dollars.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

function formatDuration(seconds) {
  if (seconds === null) return "unknown";
  if (seconds < 100) return `${Number(seconds.toPrecision(3))} s`;
  return seconds < 6000 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

const readEmbeddedJson = (id) => JSON.parse(byId(id).textContent);
// Maps, because protocols and metrics may have any name, "constructor" included.
const toMap = (object) => new Map(Object.entries(object));

const GLOSSARY = toMap(readEmbeddedJson("glossary"));

// A name without a title, such as a rubric's, is split into words.
const getMetricTitle = (name) => GLOSSARY.get(name)?.title ??
  name.replace(/(?<=[a-z0-9])[A-Z](?=[a-z])|(?<=[a-z])[0-9]/g, (start) => ` ${start.toLowerCase()}`);

// Renders the metric's title, followed by its stored name.
const renderMetricLabel = (name) => el("span", { class: "metric", title: GLOSSARY.get(name)?.formula || false },
  getMetricTitle(name), getMetricTitle(name) !== name && [" ", el("code", {}, name)]);
