"""A copy of the cluster's CognitionProtocols, for readers that have no access to the cluster."""

import logging
from collections.abc import Iterable

from pydantic import ValidationError

from cognition_protocols.protocols.declared import ProtocolDefinition
from cognition_protocols.storage.neo4j.connection import Connection

logger = logging.getLogger(__name__)

# There is one node per declared protocol, so these label scans are short.
_REPLACE_DEFINITIONS = """
OPTIONAL MATCH (old:CognitionDefinition)
SET old.isDeleted = true
WITH old WHERE old.id IN [properties IN $nodes | properties.id]
DELETE old
WITH count(*) AS replaced
UNWIND $nodes AS properties
CREATE (node:CognitionDefinition) SET node = properties
"""
_READ_DEFINITIONS = """
MATCH (node:CognitionDefinition) WHERE coalesce(node.isDeleted, false) = $deleted
RETURN node.id, node.definition
"""


async def replace_definitions(graph: Connection, definitions: Iterable[ProtocolDefinition]) -> None:
    nodes = [
        {"id": f"cognitiondefinition:{definition.name}", "definition": definition.model_dump_json()}
        for definition in definitions
    ]
    await graph.query(_REPLACE_DEFINITIONS, nodes=nodes)


async def read_definitions(graph: Connection, *, deleted: bool = False) -> list[ProtocolDefinition]:
    definitions = []
    for node_id, text in await graph.query(_READ_DEFINITIONS, deleted=deleted):
        try:
            definitions.append(ProtocolDefinition.model_validate_json(text))
        except ValidationError as error:
            logger.warning("ignoring the invalid protocol definition %r: %s", node_id, error)
    return definitions
