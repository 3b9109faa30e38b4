"""Checks the rules of ``benchmarks.rules`` with AgentLTL. It runs in AgentLTL's own environment.

It reads a JSON list of sessions from stdin, and prints their verdicts, then the CPU seconds of
reading them and of checking them.
"""

import gc
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import agentltl as ltl


class _DeliveredOrder:
    """Matches a lookup of one order whose result has the status ``delivered``."""

    def __init__(self, order: object = None) -> None:
        self._order = order

    def match(self, name: str, arguments: dict[str, Any], call: Any) -> bool:
        is_lookup = name == "get_order" and arguments["order_id"] == self._order
        return is_lookup and call.result["status"] == "delivered"

    def bind(self, bindings: dict[str, object]) -> _DeliveredOrder:
        return _DeliveredOrder(bindings["order"])


def _require_at_refund(formula: Any) -> Any:
    return ltl.Globally(ltl.Implies(ltl.Now("refund"), formula))


def _bind_order(formula: Any) -> Any:
    # The domain is the current call's order, which is faster than all orders of the trace.
    return ltl.ForAll("order", lambda trace, _, index: [trace[index].args["order_id"]], formula)


def _match_same_order(tool: str) -> Any:
    return ltl.Matches(ltl.ToolPattern(tool, {"order_id": ltl.Var("order")}))


_FORMULAS = {
    "Authenticated": ltl.Or(ltl.Not(ltl.Called("refund")), ltl.Before("find_user", "refund")),
    "OnlyDelivered": _require_at_refund(_bind_order(ltl.Once(ltl.Matches(_DeliveredOrder())))),
    "EachConfirmed": _require_at_refund(
        ltl.Previous(ltl.Since(ltl.Not(ltl.Now("refund")), ltl.Now("confirm")))
    ),
    "OncePerOrder": _require_at_refund(
        _bind_order(ltl.CountBefore(_match_same_order("refund"), 1, "<"))
    ),
    "CustomerNotified": _require_at_refund(
        _bind_order(ltl.Eventually(_match_same_order("notify")))
    ),
    "NoDeletion": ltl.CalledNTimes("delete_user", 0, "=="),
}
_CONSTRAINTS = [ltl.Constraint(name, formula) for name, formula in _FORMULAS.items()]


def _decode_session(calls: list[list[str]]) -> dict[str, Any]:
    trace = [
        {"tool_name": name, "tool_args": json.loads(arguments), "tool_result": json.loads(result)}
        for name, arguments, result in calls
    ]
    return {"tool_calls": trace}


def _check_session(session: dict[str, Any]) -> dict[str, bool]:
    report = ltl.verify_trace(session, _CONSTRAINTS)
    return {item["name"]: item["passed"] for item in report["constraints"]}


def _map_timed[T](function: Callable[[Any], T], items: list[Any]) -> tuple[list[T], float]:
    gc.collect()
    start_time = time.process_time()
    return list(map(function, items)), time.process_time() - start_time


if __name__ == "__main__":
    sessions, decoding_seconds = _map_timed(_decode_session, json.load(sys.stdin))
    # `verify_trace` starts by building a `Trace`, which is reading and not checking.
    _, trace_seconds = _map_timed(ltl.Trace.from_metrics, sessions)
    verdicts, seconds = _map_timed(_check_session, sessions)
    print(json.dumps([verdicts, decoding_seconds + trace_seconds, seconds - trace_seconds]))
