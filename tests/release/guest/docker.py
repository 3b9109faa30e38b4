"""A Docker daemon in a virtual machine, for kind and Compose.

Images are built on the host, which is faster. Neo4j and RabbitMQ also run on the host: their
images in the guest are TCP relays.
"""

import shutil
from contextlib import ExitStack, closing, contextmanager

import yaml

from cognition_protocols.sandbox.downloads import print_status
from cognition_protocols.sandbox.neo4j import Neo4j
from cognition_protocols.sandbox.rabbitmq import RabbitMQ
from tests.release.docker import Docker, get_kind_executable
from tests.release.guest import node
from tests.release.guest.archives import Image, write_images
from tests.release.guest.machine import ADDRESS, Machine
from tests.support.command import ROOT


class GuestDocker(Docker):
    def __init__(self, directory, machine):
        super().__init__(directory)
        self.run, self.forward_port, self.kind = machine.run, machine.forward_port, "kind"
        self.kind_config |= node.CONFIG
        self.kind_config["nodes"][0]["image"] = node.IMAGE

    def get_image_archive(self, source, tag):
        return f"/images/{tag}.tar"


@contextmanager
def start_guest_docker(directory, podman, sources):
    """Boot the guest and yield its Docker. `sources` maps image tags to build directories."""
    with ExitStack() as stack:
        machine = stack.enter_context(closing(Machine(directory)))
        docker = GuestDocker(directory, machine)
        user_config = ["default_user = cognition", f"default_pass = {docker.password}"]
        neo4j = Neo4j(directory / "neo4j", light=True, password=docker.password)
        rabbitmq = RabbitMQ(directory / "rabbitmq", config=user_config)
        relays = [
            _build_relay_image("neo4j", 7687, neo4j.port),
            _build_relay_image("rabbitmq", 5672, rabbitmq.port),
        ]

        images = machine.rootfs / "images"
        images.mkdir()
        for tag, source in sources.items():
            podman.save(podman.build(source, tag), images / f"{tag}.tar")
        write_images(images / "relays.tar", *relays)
        node.write_node_image(directory / "node.tar", *relays)
        (directory / "node.tar").rename(images / "node.tar")
        shutil.copy(get_kind_executable(), machine.rootfs / "usr/local/bin")
        shutil.copytree(ROOT / "manifests", machine.rootfs / "project/manifests")

        print_status(f"starting the guest; its console is in {directory / 'log'}")
        machine.start()
        for server in (neo4j, rabbitmq):
            machine.expose_host_port(stack.enter_context(server).port)
        for name in ("relays", "node"):
            machine.run("docker", "load", f"--input=/images/{name}.tar")
        yield docker


def _build_relay_image(service, port, target_port):
    services = yaml.safe_load((ROOT / "manifests" / "compose.yaml").read_text())["services"]
    command = ["socat", f"TCP-LISTEN:{port},fork,nodelay", f"TCP:{ADDRESS}:{target_port},nodelay"]
    return Image([services[service]["image"]], [node.build_minimal_rootfs()], command)
