"""Distributes analyses over operators with label selectors.

The label holds a bucket, not a shard, so changing the number of shards relabels nothing.
"""

import hashlib
from dataclasses import dataclass

from cognition_protocols.base.errors import InputError
from cognition_protocols.kube.kinds import GROUP

BUCKET_LABEL = f"{GROUP}/bucket"
BUCKET_COUNT = 256


def build_shard_labels(session_id: str) -> dict[str, str]:
    """Return the labels that assign all analyses of ``session_id`` to the same shard."""
    return {BUCKET_LABEL: str(_compute_bucket(session_id))}


def compute_hash_range(session_id: str) -> int:
    """Return one of 65,536 ranges: too few to identify a session, and unrelated to its shard."""
    return int.from_bytes(_hash_session_id(session_id)[1:3])


def _compute_bucket(session_id: str) -> int:
    return _hash_session_id(session_id)[0]


def _hash_session_id(session_id: str) -> bytes:
    return hashlib.sha256(session_id.encode(errors="replace")).digest()


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.count <= BUCKET_COUNT:
            raise InputError(f"--shards must be from 1 to {BUCKET_COUNT}")
        if not 0 <= self.index < self.count:
            raise InputError(f"--shard must be from 0 to {self.count - 1}, one less than --shards")

    def owns(self, session_id: str) -> bool:
        return _compute_bucket(session_id) % self.count == self.index

    @property
    def selector(self) -> str | None:
        """The label selector. Shard 0 also matches resources with a missing or invalid label."""
        if self.count == 1:
            return None
        if self.index == 0:
            operator, buckets = "notin", [b for b in range(BUCKET_COUNT) if b % self.count]
        else:
            operator, buckets = "in", list(range(self.index, BUCKET_COUNT, self.count))
        return f"{BUCKET_LABEL} {operator} ({','.join(map(str, buckets))})"
