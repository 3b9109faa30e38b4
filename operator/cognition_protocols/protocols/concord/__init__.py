"""CONCORD: agents agree on one decision by scoring candidates until everyone is satisfied.

``readers`` parse each generation of the protocol into a ``ConcordRun``, and ``metrics`` are
functions of that run.
"""

from pathlib import Path

from cognition_protocols.protocols.concord.metrics import METRICS
from cognition_protocols.protocols.concord.readers.commands import PREFIXES

CONFIG = Path(__file__).with_name("concord_mce_config.yaml")

__all__ = ["CONFIG", "METRICS", "PREFIXES"]
