"""Checks draft protocols on stored sessions, without writing to the store."""

from collections.abc import Callable, Iterable, Iterator

from cognition_protocols.analysis.core import AnalysisOptions
from cognition_protocols.analysis.pipeline import Pipeline
from cognition_protocols.judge import JudgeService
from cognition_protocols.protocols.catalog import Catalog
from cognition_protocols.results.model import Failure, SessionResult
from cognition_protocols.session import Session


def check_drafts(
    drafts: Catalog,
    results: Iterable[SessionResult],
    load_session: Callable[[str], Session | None],
) -> Iterator[SessionResult]:
    """Yield ``results`` with their scores and costs, but only the findings of ``drafts``."""
    pipeline, names = Pipeline(drafts, JudgeService(None)), list(drafts.declared)
    for result in results:
        # A draft differs from the stored revision of its name, but is checked now.
        result.stale, result.stale_protocols = result.has_session_changed, []
        result.revisions = dict(drafts.revisions)
        if session := load_session(result.session_id):
            session.labels |= result.labels
            draft = pipeline.analyze(session, AnalysisOptions(evaluate=names))
            result.protocols, result.failures = draft.protocols, draft.failures
            result.warnings = draft.warnings
        else:
            result.protocols, result.warnings = [], []
            result.failures = [
                Failure(
                    protocol=name, reason="DetectorFailed", message="the session has no content"
                )
                for name in names
            ]
        yield result
