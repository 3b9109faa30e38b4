"""CONCORD's metrics. Each module registers its metrics on import, which sets the catalog order."""

# isort: off
from cognition_protocols.protocols.concord.metrics.metric_set import METRICS
from cognition_protocols.protocols.concord.metrics import outcome
from cognition_protocols.protocols.concord.metrics import tokens
from cognition_protocols.protocols.concord.metrics import judged

__all__ = ["METRICS", "judged", "outcome", "tokens"]
