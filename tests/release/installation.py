"""The chart, installed with Helm. The scenarios reach it through kubectl, Bolt and AMQP alone."""

import json
from urllib.parse import unquote, urlsplit
from uuid import uuid4

from cognition_protocols.sandbox.examples import EXAMPLES, generate_session
from tests.support.chart import CHART, RELEASE, get_helm_path, run_program
from tests.support.graph import Graph
from tests.support.queue import Queues
from tests.support.waiting import scale_timeout

NAMESPACE = "scenarios"
TOKEN = "made-up-token"


class Installation:
    """A Helm release. `pods` runs its Deployments, and has `wait_for_rollout` and `read_logs`."""

    def __init__(self, cluster, pods, neo4j_env, rabbitmq_url, values):
        self._cluster, self.pods, self._values = cluster, pods, values
        self.graph, self.queues = Graph(neo4j_env), Queues(rabbitmq_url)
        self.queues.declare(self.queues.output)
        self.queues.declare(self.queues.feedback)
        create_namespace(cluster, NAMESPACE, neo4j_env["NEO4J_AUTH"], rabbitmq_url)
        self.kubectl("label", "ns", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")

    def kubectl(self, *args, input=None):
        return self._cluster.kubectl("--namespace", NAMESPACE, *args, input=input)

    def get(self, *args):
        return json.loads(self.kubectl("get", *args, "-o", "json"))

    def load_example(self, example="both-protocols"):
        """Load `example` into the graph as a new session, and return the session id."""
        session_id = f"release-{uuid4().hex[:8]}"
        self.graph.load(generate_session(session_id, EXAMPLES[example]))
        return session_id

    def create_analysis(self, session_id, **spec):
        resource = {
            "apiVersion": "protocols.cognition.io/v1alpha1",
            "kind": "ProtocolAnalysis",
            "metadata": {"name": session_id},
            "spec": {"sessionId": session_id, **spec},
        }
        self.kubectl("apply", "-f", "-", input=json.dumps(resource))

    def wait_until_ready(self, resource):
        """Wait until `resource` is Ready, and return its status."""
        self.kubectl("wait", resource, "--for=condition=Ready", f"--timeout={scale_timeout(120)}s")
        return self.get(resource)["status"]

    def upgrade(self, chart=CHART, **values):
        """Install or upgrade, and wait until the pods are ready."""
        bridge = {
            "inputQueue": self.queues.input,
            "outputQueues": [self.queues.output],
            "feedbackQueue": self.queues.feedback,
            "extraEnv": [{"name": "COGNITION_PROTOCOLS_BACKOFF_LIMIT", "value": "1"}],
        }
        intake = {"intake": {"quietSeconds": 1}} if chart == CHART else {}
        values_json = json.dumps({"bridge": bridge, **intake, **self._values, **values})
        self.helm("upgrade", "--install", RELEASE, chart, "--values=-", input=values_json)
        self.pods.wait_for_rollout()

    def helm(self, *args, input=""):
        return run_program(
            get_helm_path(), *args, "-n", NAMESPACE, input=input, env=self._cluster.env
        )


def create_namespace(cluster, name, neo4j_auth, rabbitmq_url):
    """Create the namespace `name`, with the Secrets that the chart's default values name."""
    broker = urlsplit(rabbitmq_url)
    cluster.kubectl("create", "namespace", name)
    for server, data in {
        "neo4j": [f"NEO4J_AUTH={neo4j_auth}"],
        "intake": [f"token={TOKEN}"],
        "serve": [f"token={TOKEN}-to-read"],
        "rabbitmq": [f"username={broker.username}", f"password={unquote(broker.password)}"],
    }.items():
        literals = [f"--from-literal={pair}" for pair in data]
        cluster.kubectl("create", "secret", "generic", f"{RELEASE}-{server}", "-n", name, *literals)
