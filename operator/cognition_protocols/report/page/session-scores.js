// The scores of a session, and the form that adds one.

function renderSessionScores(result, canAnnotate) {
  if (!result.scores && !canAnnotate) return null;
  const list = el("ul", { "aria-label": "Scores" });
  const drawScores = ({ scores = {}, scoreNotes = {} }) => {
    const notes = toMap(scoreNotes);
    replaceContent(list, Object.entries(scores).map(([name, value]) =>
      el("li", {}, el("bdi", {}, name), " ", el("strong", {}, String(value)),
        notes.has(name) && [" ", el("bdi", { class: "muted" }, notes.get(name))])),
    !Object.keys(scores).length && el("li", { class: "muted" }, "None yet"));
  };
  drawScores(result);
  return el("div", { class: "session-fact session-scores" }, el("h2", {}, "Scores"),
    el("div", {}, list, canAnnotate && renderScoreForm(result.sessionId, drawScores)));
}

// `onSave(result)` receives the session's result after each change.
function renderScoreForm(sessionId, onSave) {
  const status = el("p", { role: "status" });
  const showStatus = (tone, text) => replaceContent(status, el("span", { class: tone }, text));
  const form = el("form", { onsubmit: saveScore },
    el("label", {}, "Name", el("input", { name: "score", required: "", pattern: ".*\\S.*", placeholder: "rating" })),
    el("label", {}, "Value", el("input", { name: "value", type: "number", step: "any", required: "" })),
    el("label", { class: "note" }, "Note", el("input", { name: "note", placeholder: "optional" })),
    el("button", {}, "Save score"));

  async function saveScore(event) {
    event.preventDefault();
    const { score, value, note } = Object.fromEntries(new FormData(form));
    const name = score.trim();
    showStatus("muted", "Saving…");
    try {
      await source.annotate(sessionId, { scores: { [name]: Number(value) }, notes: note ? { [name]: note } : {} });
    } catch (error) {
      // A new tab keeps the text of this form.
      const signIn = el("a", { href: "./", target: "_blank" }, "Sign in again");
      return showStatus("bad", error.status === 401 ? ["Your sign-in has expired. ", signIn, ", then save."] : `Saving failed: ${error.message}`);
    }
    form.reset();
    showStatus("good", `Saved ${name}.`);
    await source.session(sessionId).then(({ result }) => onSave(result),
      () => showStatus("warn", `Saved ${name}. Reload the page to see it.`));
  }
  return el("details", {}, el("summary", {}, "Add a score"), form, renderMuted("A score replaces an earlier one of the same name."), status);
}
