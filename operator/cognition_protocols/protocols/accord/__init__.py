"""ACCORD: agents agree on a task and the meaning of its terms, and lock both in a contract."""

from pathlib import Path

from cognition_protocols.protocols.accord.kernel import PREFIXES
from cognition_protocols.protocols.accord.metrics import METRICS

CONFIG = Path(__file__).with_name("accord_mce_config.yaml")

__all__ = ["CONFIG", "METRICS", "PREFIXES"]
