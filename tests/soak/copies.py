"""Fills the graph with many sessions quickly, by copying a few inside Neo4j."""

from tests.support import chaos

_ORIGINAL_COUNT, _BATCH_SIZE = 100, 500
_STATES = {"hasInitialState": ("State", {}), "hasFinalState": ("State", {})}
#: Maps each edge type below a Session to the child's label and the child's own subtree.
_CALLS = {"hasLLMCall": ("LLMCall", _STATES), "hasToolCall": ("ToolCall", _STATES)}
_TREE = _STATES | {"hasMASCall": ("MASCall", {"hasAgentCall": ("AgentCall", _STATES | _CALLS)})}


def _iter_copy_clauses(old, new, tree):
    """Yield the Cypher clauses that copy the subtree of node `old` to node `new`."""
    for edge, (label, subtree) in tree.items():
        child, copy = f"{old}_", f"{new}_"
        yield f"FOREACH ({child} IN [({old})-[:{edge}]->(x) | x] |"
        yield f"CREATE ({new})-[:{edge}]->({copy}:{label})"
        yield f"SET {copy} = {child} {{.*, id: {child}.id + ':' + row.id, sessionId: row.id}}"
        if (kind := label.removesuffix("Call")) in ("Agent", "LLM", "Tool"):
            yield f"FOREACH (used IN [({child})-[:executes{kind}]->(x) | x] |"
            yield f"CREATE ({copy})-[:executes{kind}]->(used))"
        yield from _iter_copy_clauses(child, copy, subtree)
        yield ")"


_COPY = f"""
UNWIND $rows AS row
MATCH (old:Session {{id: row.original}})
CREATE (new:Session) SET new = old {{.*, id: row.id, sessionId: row.id}}
{" ".join(_iter_copy_clauses("old", "new", _TREE))}
"""


def load_copies(graph, session_ids):
    """Like `chaos.load_example_sessions`. Copies have no load marker, like platform sessions."""
    originals = session_ids[:_ORIGINAL_COUNT]
    expected = chaos.load_example_sessions(graph, originals)
    for start in range(_ORIGINAL_COUNT, len(session_ids), _BATCH_SIZE):
        numbered = enumerate(session_ids[start : start + _BATCH_SIZE], start)
        rows = [
            {"id": name, "original": originals[index % _ORIGINAL_COUNT]} for index, name in numbered
        ]
        graph.query(_COPY, rows=rows)
        expected |= {row["id"]: expected[row["original"]] for row in rows}
    return expected
