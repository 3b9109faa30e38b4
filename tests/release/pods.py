"""Run the API server's Deployments as local processes, for clusters without a kubelet."""

import base64
import json
from pathlib import Path

from cognition_protocols.sandbox.stack import IntakeProcess, ServeProcess, Service
from tests.support.chart import (
    create_kubeconfig,
    get_container,
    get_pod_spec,
    read_object_data,
    resolve_container_env,
)


class Pods:
    """One process for each Deployment."""

    def __init__(self, cluster, namespace, directory):
        self._cluster, self._namespace, self._directory = cluster, namespace, directory
        self._running = {}

    def wait_for_rollout(self):
        output = self._cluster.kubectl("get", "deployments", "-n", self._namespace, "-o", "json")
        deployments = {
            json.dumps(deployment["spec"]): deployment for deployment in json.loads(output)["items"]
        }
        for spec in self._running.keys() - deployments.keys():
            self._stop_service(spec)
        for spec in deployments.keys() - self._running.keys():
            self._running[spec] = self._create_service(deployments[spec])
            self._running[spec].launch()
        for service in self._running.values():
            service.wait_until_ready()

    def read_logs(self):
        return "\n".join(path.read_text()[-10_000:] for path in self._directory.glob("*.log"))

    def close(self):
        for service in self._running.values():
            service.kill()

    def _stop_service(self, spec):
        grace_seconds = json.loads(spec)["template"]["spec"]["terminationGracePeriodSeconds"]
        assert self._running.pop(spec).stop(grace_seconds) == 0

    def _create_service(self, deployment):
        mounts = self._write_volumes(deployment)

        def find_local_file(path):
            return str(path.parent) in mounts and mounts[str(path.parent)] / path.name

        variables = {
            name: str(mounts.get(value) or find_local_file(Path(value)) or value)
            for name, value in resolve_container_env(self._cluster, deployment).items()
        }
        variables["KUBECONFIG"] = str(create_kubeconfig(self._cluster, deployment))
        return self._create_process(get_container(deployment)["args"], variables)

    def _create_process(self, args, variables, **program):
        if args[0] == "serve":
            self.serving = ServeProcess(self._directory, variables, args, **program)
            return self.serving
        if args[0] != "intake":
            return Service(args, self._directory, variables, **program)
        self.intake = IntakeProcess(self._directory, variables, args, **program)
        return self.intake

    def _write_volumes(self, deployment):
        """Write each mounted ConfigMap and Secret to a directory; return those by mount path."""
        volumes = {volume["name"]: volume for volume in get_pod_spec(deployment)["volumes"]}
        directories = {}
        for mount in get_container(deployment)["volumeMounts"]:
            if name := volumes[mount["name"]].get("configMap", {}).get("name"):
                directory = directories[mount["mountPath"]] = Path(self._directory, name)
                directory.mkdir(exist_ok=True)
                for file, text in read_object_data(
                    self._cluster, "configmap", name, deployment
                ).items():
                    (directory / file).write_text(text)
            elif name := volumes[mount["name"]].get("secret", {}).get("secretName"):
                directory = directories[mount["mountPath"]] = Path(self._directory, name)
                directory.mkdir(exist_ok=True)
                for file, text in read_object_data(
                    self._cluster, "secret", name, deployment
                ).items():
                    (directory / file).write_bytes(base64.b64decode(text))
        return directories
