"""A Neo4j test client, independent of the product's connection."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import neo4j
import pytest

from cognition_protocols.session import Session, parse_context
from cognition_protocols.storage.neo4j.result_writer import LOCK_SESSION
from cognition_protocols.storage.neo4j.session_writer import load_session
from cognition_protocols.storage.neo4j.settings import GraphSettings
from cognition_protocols.storage.neo4j.store import GraphStore


class Graph:
    def __init__(self, env):
        self.env = env
        with mock.patch.dict("os.environ", env):
            self.settings = GraphSettings.load()
        self._driver = neo4j.GraphDatabase.driver(
            self.settings.address, auth=self.settings.credentials, notifications_min_severity="OFF"
        )

    def close(self):
        self._driver.close()

    def query(self, cypher, **parameters):
        """Run `cypher` and return the rows as dicts."""
        result = self._driver.execute_query(cypher, parameters, database_="neo4j")
        return [row.data() for row in result.records]

    def explain_query(self, cypher, **parameters):
        """Return the operator names in the query plan of `cypher`."""
        result = self._driver.execute_query(f"EXPLAIN {cypher}", parameters, database_="neo4j")
        steps = [result.summary.plan]
        for step in steps:
            steps += step.get("children", [])
        return {step["operatorType"].partition("@")[0] for step in steps}

    def clear(self):
        delete_batch = "MATCH (n) WITH n LIMIT 20000 DETACH DELETE n RETURN count(*) AS deleted"
        while self.query(delete_batch)[0]["deleted"]:
            pass

    def drop_schema(self):
        for kind in ("CONSTRAINT", "INDEX"):
            list_statement = f"SHOW {kind} YIELD name, type WHERE type <> 'LOOKUP' RETURN name"
            for row in self.query(list_statement):
                self.query(f"DROP {kind} {row['name']}")

    def load(self, *sessions):
        """Write sessions, or the dicts of session files, as `load` does."""

        async def write():
            async with GraphStore(self.settings) as store:
                for session in sessions:
                    await load_session(
                        store, session if isinstance(session, Session) else parse_context(session)
                    )

        # On a thread, so that it also works inside a test's own event loop.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, write()).result()

    @contextmanager
    def lock_session(self, session_id):
        """Hold the session's write lock, which blocks any analysis of `session_id`."""
        with self._driver.session(database="neo4j") as session, session.begin_transaction() as tx:
            tx.run(LOCK_SESSION, session=session_id).consume()
            yield

    def read_report(self, session_id):
        """Return the session's report node, or None."""
        rows = self.query(
            "MATCH (r:CognitionProtocolReport)-[:reportsOn]->(:Session {id: $id}) RETURN r",
            id=session_id,
        )
        assert len(rows) <= 1
        return rows[0]["r"] if rows else None

    def read_metrics(self, session_id):
        """Return the session's stored metric values by name."""
        rows = self.query(
            "MATCH (:Session {id: $id})<-[:reportsOn]-()<-[:measures]-(result:MetricResult)"
            "-[:ofMetricType]->(metric:Metric) RETURN metric.name AS name, result.result AS value",
            id=session_id,
        )
        values = {row["name"]: row["value"] for row in rows}
        assert len(values) == len(rows)
        return values

    def dump_contents(self):
        """Return a snapshot of all nodes and edges."""
        return (
            self.query("MATCH (n) RETURN labels(n) AS labels, n ORDER BY elementId(n)"),
            self.query("MATCH (a)-[e]->(b) RETURN a.id, type(e), b.id ORDER BY elementId(e)"),
        )


@pytest.fixture
def graph(neo4j_server):
    """A client of the shared Neo4j. Data of earlier tests remains until `clear()` is called."""
    graph = Graph(neo4j_server.env)
    yield graph
    graph.close()
