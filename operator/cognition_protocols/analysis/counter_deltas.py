"""Computes what a result adds to the totals over all sessions, so that a rerun adds nothing.

The store keeps the high-water mark of each amount with the result. A session that has grown adds
only the difference.
"""

import json
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from cognition_protocols.evaluation import Scored
from cognition_protocols.results.model import Counts, ProtocolResult, SessionResult

#: Keyed by counter name, protocol (or empty), and token kind, state or rule (or empty).
Amounts = dict[tuple[str, str, str], float]

TOKEN_KINDS = ("uncached_input", "cache_read", "cache_write", "output")
STATES = ("enabled", "activated", "outcome_known", "finished", "priced")
VIOLATED_SESSIONS = "rule_violated_sessions"


class CounterDelta(NamedTuple):
    amounts: Amounts
    #: The protocol and result of each metric that was scored for the first time.
    scores: list[tuple[str, Scored]]
    #: The high-water marks as JSON, to store and pass to the next run.
    state_json: str


class CounterSink(Protocol):
    """The totals over all sessions, which a store adds to after each commit."""

    def list_scores(self, run: ProtocolResult) -> list[Scored]:
        """Return the metric values that ``run`` adds."""

    def add(self, delta: CounterDelta) -> None: ...


def compute_detection_delta(result: SessionResult, counted: str | None) -> CounterDelta:
    amounts = _build_usage_amounts("session", "", result.counts)
    amounts["sessions", "", ""] = 1
    amounts["sessions_priced", "", ""] = result.counts.dollars is not None
    for protocol in result.protocols:
        amounts["protocol_sessions", protocol.name, "enabled"] = protocol.enabled
        amounts["protocol_sessions", protocol.name, "activated"] = protocol.activated
    return _compute_delta(amounts, [], counted)


def compute_evaluation_delta(
    protocol: ProtocolResult, scores: Iterable[Scored], counted: str | None
) -> CounterDelta:
    name, counts = protocol.name, protocol.counts or Counts()
    amounts = _build_usage_amounts("protocol", name, counts)
    amounts["protocol_sessions", name, "outcome_known"] = protocol.finished is not None
    amounts["protocol_sessions", name, "finished"] = bool(protocol.finished)
    amounts["protocol_sessions", name, "priced"] = counts.dollars is not None
    # A rule's metric keeps its first value, but a session that passed may go on to violate it.
    for rule in protocol.rules:
        if rule.status == "violated":
            amounts[VIOLATED_SESSIONS, name, rule.name] = 1
    return _compute_delta(amounts, [(name, score) for score in scores], counted)


def _build_usage_amounts(scope: str, protocol: str, counts: Counts) -> Amounts:
    cache_read, cache_write = counts.cache_read_tokens or 0, counts.cache_write_tokens or 0
    tokens = (
        (counts.input_tokens or 0) - cache_read - cache_write,
        cache_read,
        cache_write,
        counts.output_tokens or 0,
    )
    amounts: Amounts = {(f"{scope}_dollars", protocol, ""): counts.dollars or 0}
    for kind, count in zip(TOKEN_KINDS, tokens, strict=True):
        amounts[f"{scope}_tokens", protocol, kind] = count
    return amounts


def _compute_delta(
    amounts: Amounts, scores: list[tuple[str, Scored]], counted: str | None
) -> CounterDelta:
    previous_state = json.loads(counted or "{}")
    high_water_marks: dict[str, float] = previous_state.get("amounts", {})
    increments: Amounts = {}
    for key, amount in amounts.items():
        if (increment := amount - high_water_marks.get("/".join(key), 0)) > 0:
            increments[key], high_water_marks["/".join(key)] = increment, float(amount)
    seen = set(previous_state.get("metrics", ()))
    new_scores = {score.name: (name, score) for name, score in scores if score.name not in seen}
    new_state = {"amounts": high_water_marks, "metrics": sorted(seen | new_scores.keys())}
    return CounterDelta(
        increments, list(new_scores.values()), json.dumps(new_state, separators=(",", ":"))
    )
