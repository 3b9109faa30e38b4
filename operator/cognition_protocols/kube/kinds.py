"""The resource kinds that the project uses, and their API paths."""

from dataclasses import dataclass
from urllib.parse import quote

GROUP = "protocols.cognition.io"
VERSION = "v1alpha1"


@dataclass(frozen=True)
class ResourceKind:
    name: str
    plural: str
    group: str = GROUP
    version: str = VERSION

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    def build_path(self, namespace: str | None, name: str | None = None) -> str:
        """Return the URL path. A ``namespace`` of ``None`` is cluster scope, or all namespaces."""
        parts = ["/apis" if self.group else "/api", self.api_version]
        if namespace:
            parts += ["namespaces", quote(namespace, safe="")]
        parts.append(self.plural)
        if name:
            parts.append(quote(name, safe=""))
        return "/".join(parts)


ANALYSES = ResourceKind("ProtocolAnalysis", "protocolanalyses")
PROTOCOLS = ResourceKind("CognitionProtocol", "cognitionprotocols")
MONITORS = ResourceKind("ProtocolMonitor", "protocolmonitors")
EVENTS = ResourceKind("Event", "events", "", "v1")
LEASES = ResourceKind("Lease", "leases", "coordination.k8s.io", "v1")
ACCESS_REVIEWS = ResourceKind(
    "SelfSubjectAccessReview", "selfsubjectaccessreviews", "authorization.k8s.io", "v1"
)
