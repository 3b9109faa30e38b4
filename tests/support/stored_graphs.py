"""Reads the graphs that earlier releases stored, and restores them into the shared Neo4j."""

import base64
import gzip
import json
from itertools import groupby

from neo4j.time import DateTime

from tests.support.command import ROOT
from tools.record_stored import EDGES, NODES

STORED = ROOT / "tests" / "compatibility" / "stored"
VERSIONS = sorted(path.name.removesuffix(".json.gz") for path in STORED.iterdir())
#: Properties that are compared with Neo4j's clock, or with each other.
CLOCK_PROPERTIES = ("readAt", "changedAt", "dueAt", "quietAt", "pendingSince", "sendAt")


def read_stored(version):
    text = gzip.decompress((STORED / f"{version}.json.gz").read_bytes())
    return json.loads(text, object_hook=decode_property)


def decode_property(value):
    if "$bytes" in value:
        return base64.b64decode(value["$bytes"])
    return DateTime.from_iso_format(value["$datetime"]) if "$datetime" in value else value


def group_by(items, key):
    return [(name, list(group)) for name, group in groupby(sorted(items, key=key), key)]


def restore_graph(graph, nodes, edges):
    ids = {}
    for labels, group in group_by(nodes, lambda node: ":".join(node["labels"])):
        create = f"UNWIND $nodes AS node CREATE (n:{labels}) SET n = node.properties"
        rows = graph.query(f"{create} RETURN node.key AS old, elementId(n) AS new", nodes=group)
        ids |= {row["old"]: row["new"] for row in rows}
    for edge_type, group in group_by(edges, lambda edge: edge["type"]):
        graph.query(
            "UNWIND $edges AS edge MATCH (a) WHERE elementId(a) = edge.start "
            "MATCH (b) WHERE elementId(b) = edge.end "
            f"CREATE (a)-[e:{edge_type}]->(b) SET e = edge.properties",
            edges=[edge | {"start": ids[edge["start"]], "end": ids[edge["end"]]} for edge in group],
        )


def migrate_graph(graph, stored):
    """Restore and open the graph of the recording `stored`, and return its nodes and edges."""
    graph.clear()
    # Old data may violate a constraint of this version, which then has to migrate it.
    graph.drop_schema()
    restore_graph(graph, stored["nodes"], stored["edges"])
    # The recording's clock may have been ahead of this one. Halving keeps the order of the times.
    graph.query("MATCH (n) SET " + ", ".join(f"n.{key} = n.{key} / 2" for key in CLOCK_PROPERTIES))
    graph.load()  # Opening the store migrates the data and creates the schema.
    return graph.query(NODES), graph.query(EDGES)
