"""Starts the servers and this project's long-running commands, and manages the data directory."""

import os
import re
import secrets
import shlex
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError

from cognition_protocols.base.errors import InputError
from cognition_protocols.sandbox import reaper
from cognition_protocols.sandbox.cluster import Cluster
from cognition_protocols.sandbox.downloads import print_status, run_concurrently
from cognition_protocols.sandbox.loopback import HOST, find_free_port, is_http_ok, is_port_free
from cognition_protocols.sandbox.neo4j import Neo4j
from cognition_protocols.sandbox.process import Process, get_inherited_environment
from cognition_protocols.sandbox.rabbitmq import RabbitMQ
lazy from cognition_protocols.serve.settings import ServeSettings

COMMAND = (sys.executable, "-P", "-m", "cognition_protocols")


class Service(Process):
    """A command such as ``["operator"]``, which is ready when its ``/readyz`` returns 200.

    ``program`` selects another executable, such as the direct worker.
    """

    def __init__(
        self,
        args: Sequence[str],
        directory: Path,
        variables: Mapping[str, str],
        *,
        program: Sequence[str | Path] = COMMAND,
    ) -> None:
        self.port = find_free_port()
        self.url = f"http://{HOST}:{self.port}"
        name = args[0] if program == COMMAND else Path(program[-1]).name
        super().__init__(
            name,
            [*program, *args],
            directory / f"{name}-{self.port}.log",
            variables={
                # A process that is killed leaves its temporary files behind.
                "TMPDIR": str(directory),
                **variables,
                "COGNITION_PROTOCOLS_MONITORING_ADDRESS": f"{HOST}:{self.port}",
            },
            is_ready=lambda: is_http_ok(self.port, "/readyz"),
        )


class IntakeProcess(Service):
    """The intake on free loopback ports. ``env`` points an OTLP exporter at its endpoints."""

    def __init__(
        self,
        directory: Path,
        variables: Mapping[str, str],
        args: Sequence[str] = ("intake",),
        *,
        ports: tuple[int, int] | None = None,
        program: Sequence[str | Path] = COMMAND,
    ) -> None:
        self.http_port, self.grpc_port = ports or (find_free_port(), find_free_port())
        self.endpoint = f"http://{HOST}:{self.http_port}"
        self.grpc_endpoint = f"http://{HOST}:{self.grpc_port}"
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.endpoint,
            # Some SDKs default to gRPC, which this endpoint does not serve.
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTLP_GRPC_ENDPOINT": self.grpc_endpoint,
        }
        flags = f"--host={HOST}", f"--http-port={self.http_port}", f"--grpc-port={self.grpc_port}"
        super().__init__([*args, *flags], directory, variables, program=program)


SERVE_TOKEN_VARIABLE = "COGNITION_PROTOCOLS_SERVE_TOKEN"


class ServeProcess(Service):
    """The ``serve`` command. ``page_url`` is the web page; ``url`` has the probes and metrics."""

    def __init__(
        self,
        directory: Path,
        variables: Mapping[str, str],
        args: Sequence[str] = ("serve",),
        *,
        port: int | None = None,
        program: Sequence[str | Path] = COMMAND,
    ) -> None:
        port = port or find_free_port()
        self.page_url = f"http://{HOST}:{port}"
        flags = f"--host={HOST}", f"--port={port}"
        super().__init__([*args, *flags], directory, variables, program=program)


_STATE_FILE, _LOCK_FILE = "sandbox.json", "sandbox.lock"


class PersistentState(BaseModel):
    """Values that persist across restarts: the Neo4j password and the ports that clients use."""

    password: str = Field(default_factory=lambda: secrets.token_hex(12))
    http_port: int = Field(default_factory=find_free_port)
    grpc_port: int = Field(default_factory=find_free_port)
    serve_port: int = Field(default_factory=find_free_port)


@contextmanager
def open_data_directory(directory: Path) -> Iterator[PersistentState]:
    """Lock ``directory`` against other sandboxes, and yield its stored or new state."""
    state_path, lock = directory / _STATE_FILE, FileLock(directory / _LOCK_FILE, blocking=False)
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not state_path.exists() and any(path.name != _LOCK_FILE for path in directory.iterdir()):
            raise InputError(
                f"{directory} contains other files; pass a new or empty directory to --data"
            )
        lock.acquire()
        saved_state = (
            PersistentState.model_validate_json(state_path.read_bytes())
            if state_path.exists()
            else PersistentState()
        )
        if not (is_port_free(saved_state.http_port) and is_port_free(saved_state.grpc_port)):
            saved_state = PersistentState(password=saved_state.password)
        if not is_port_free(saved_state.serve_port):
            saved_state.serve_port = find_free_port()
        temporary_path = directory / f"{_STATE_FILE}.new"
        temporary_path.touch(mode=0o600)
        temporary_path.write_text(saved_state.model_dump_json(), encoding="utf-8")
        temporary_path.replace(state_path)
    except Timeout:
        raise InputError(f"another sandbox is using {directory}") from None
    except ValidationError:
        raise InputError(f"{state_path} is damaged, so the Neo4j password in it is lost") from None
    except OSError as error:
        raise InputError(
            f"cannot store data in {directory}: {os.strerror(error.errno or 0)}"
        ) from None
    try:
        yield saved_state
    finally:
        lock.release()


#: The programs that the sandbox puts on the path.
PROGRAMS = ("kubectl", "cognition-protocols")
# These variables override the general endpoint, so the command's spans would bypass the intake.
_SIGNAL_SPECIFIC_VARIABLE = re.compile(
    r"OTEL_EXPORTER_OTLP_(TRACES|LOGS|METRICS)_(ENDPOINT|PROTOCOL)"
)


@dataclass(frozen=True)
class Sandbox:
    directory: Path
    cluster: Cluster
    neo4j: Neo4j
    rabbitmq: RabbitMQ
    #: The operator, the bridge and the intake, unless the sandbox is bare; and ``serve``.
    services: Sequence[Service]
    #: The complete environment for a command that runs in the sandbox.
    env: dict[str, str]
    #: The subset of ``env`` that points at the sandbox's servers.
    connections: dict[str, str] = field(default_factory=dict)

    @property
    def processes(self) -> list[Process]:
        return [self.cluster.etcd, self.cluster, self.neo4j, self.rabbitmq, *self.services]


def download_servers() -> None:
    run_concurrently(Neo4j.download, RabbitMQ.download, Cluster.download)


@contextmanager
def start_sandbox(
    *, bare: bool = False, data: Path | None = None, serve: bool = False, light: bool = False
) -> Iterator[Sandbox]:
    """Start all servers and yield when they are ready. Stop every process on exit.

    All files are deleted on exit, except the graph and the resources in the ``data`` directory.
    ``light`` is passed to ``Neo4j``.
    """
    with ExitStack() as cleanup:
        data = data and data.absolute()
        state = cleanup.enter_context(open_data_directory(data)) if data else PersistentState()
        download_servers()
        temporary = tempfile.TemporaryDirectory(prefix="cognition-protocols-")
        reaper.register_target(temporary.name)
        cleanup.callback(reaper.unregister_target, temporary.name)
        directory = Path(cleanup.enter_context(temporary))

        def launch_processes(*processes: Process) -> None:
            for process in processes:
                # A graceful shutdown is only worth its time if the data is persistent.
                cleanup.callback(process.stop if data and process is not rabbitmq else process.kill)
                process.launch()

        neo4j = Neo4j((data or directory) / "neo4j", light=light, password=state.password)
        rabbitmq = RabbitMQ(directory / "rabbitmq")
        cluster = Cluster(directory / "cluster", data)
        print_status("starting Neo4j, RabbitMQ, etcd and kube-apiserver")
        start_time = time.monotonic()
        launch_processes(neo4j, rabbitmq, cluster)
        cluster.wait_until_ready()
        cluster.install_crds()
        rabbitmq.wait_until_ready()
        neo4j.wait_until_ready()

        connections = cluster.env | neo4j.env | rabbitmq.env
        names = () if bare else ("operator", "bridge")
        variables = connections | get_judge_overrides()
        services = [Service([name], directory, variables) for name in names]
        if not bare:
            intake = IntakeProcess(directory, connections, ports=(state.http_port, state.grpc_port))
            services.append(intake)
            connections |= intake.env
        if serve:
            args = "serve", "--namespace=default"
            settings = ServeSettings.load()
            if token := settings.serve_token or settings.generate_missing_token():
                connections[SERVE_TOKEN_VARIABLE] = token.get_secret_value()
            services.append(
                serve_process := ServeProcess(directory, connections, args, port=state.serve_port)
            )
            connections["SERVE_URL"] = serve_process.page_url
        launch_processes(*services)
        for service in services:
            service.wait_until_ready()
        print_status(f"ready in {time.monotonic() - start_time:.0f} s; logs are in {directory}")

        connections["KUBECACHEDIR"] = str(cluster.kubectl_cache)
        inherited = get_inherited_environment().items()
        env = {
            name: value
            for name, value in inherited
            if bare or not _SIGNAL_SPECIFIC_VARIABLE.fullmatch(name)
        }
        env |= connections
        env["PATH"] = os.pathsep.join(
            [str(_create_bin_directory(directory, cluster)), *get_search_path()]
        )
        yield Sandbox(directory, cluster, neo4j, rabbitmq, services, env, connections)


def get_judge_overrides() -> dict[str, str]:
    """Return variables that disable the judge, unless an ``LLM_`` variable configures one.

    ``OPENAI_API_KEY`` alone is usually the key of the agent that runs in the sandbox. It must not
    make the operator send that agent's conversations to OpenAI.
    """
    names = "LLM_API_KEY LLM_MODEL_NAME LLM_PROVIDER LLM_BASE_MODEL_URL LLM_BASE_MODEL_URL_MCE"
    return {} if any(map(os.environ.get, names.split())) else {"OPENAI_API_KEY": ""}


def get_search_path() -> list[str]:
    """Return the entries of PATH, followed by this installation's scripts directory."""
    return [*os.get_exec_path(), sysconfig.get_path("scripts")]


def _create_bin_directory(directory: Path, cluster: Cluster) -> Path:
    """Create a directory with only ``PROGRAMS``, so that nothing else on PATH is shadowed."""
    programs = directory / "bin"
    programs.mkdir()
    (programs / "kubectl").symlink_to(cluster.bin_directory / "kubectl")
    launcher = programs / "cognition-protocols"
    launcher.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n'))
    launcher.chmod(0o755)
    return programs
