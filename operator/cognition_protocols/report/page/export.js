// Downloads the overview's matching sessions as CSV. An unknown value is an empty cell.

// A position at which a spreadsheet would start a formula, as in report/serialization.py.
const FORMULA_START = /(?:^|(?<=;))(?=[\s"]*[-=+@])/g;

function formatCsvCell(value) {
  if (typeof value !== "string") return value ?? "";
  const text = value.replace(/\p{Cc}/gu, " ").replace(FORMULA_START, "'");
  return /[,;"]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function buildCsvRecord(row) {
  const labelsByKey = Map.groupBy(row.labels, (label) => label.split("=")[0]);
  return new Map([
    ["sessionId", row.id], ["startTime", row.time === null ? null : new Date(row.time).toISOString()],
    ["agents", row.agents.join(" | ")], ["verdict", row.verdicts.join(" | ")],
    ...["tokens", "dollars", "dollarsLowerBound", "seconds", "stale"].map((name) => [name, row[name]]),
    ...["rules", "violated"].map((name) => [name, getFacetValues(row, name).join(" | ")]),
    ...Object.entries(row.scores).map(([name, score]) => [`scores.${name}`, score]),
    ...[...labelsByKey].map(([key, labels]) => [`labels.${key}`, labels.map((label) => label.slice(key.length + 1)).join(" | ")]),
    ...row.runs.flatMap((run) => Object.entries(run.values).map(([name, value]) => [`${run.name}/${name}`, value])),
  ]);
}

async function exportSessions({ target: button }) {
  button.disabled = true;
  try {
    const records = (await source.rows(parseLocation().params)).map(buildCsvRecord);
    const columns = new Set(["sessionId"]);
    for (const record of records) for (const name of record.keys()) columns.add(name);
    const formatLine = (getCell) => `${Array.from(columns, (name) => formatCsvCell(getCell(name))).join(",")}\r\n`;
    const lines = [formatLine((name) => name), ...records.map((record) => formatLine((name) => record.get(name)))];
    const href = URL.createObjectURL(new Blob(lines, { type: "text/csv" }));
    el("a", { href, download: "sessions.csv" }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    showNotice(`The export failed. ${error.message}`);
  }
  button.disabled = false;
}
