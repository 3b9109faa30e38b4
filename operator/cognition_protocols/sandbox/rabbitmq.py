"""RabbitMQ, with a private Erlang port mapper (epmd)."""

import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from cognition_protocols.sandbox.conda import conda_tools
from cognition_protocols.sandbox.loopback import HOST, find_free_port, is_listening
from cognition_protocols.sandbox.process import Process

_PACKAGE_SPECS = ("rabbitmq-server=4.2.5", "erlang=27.3.4")
# Idle schedulers sleep instead of spinning, and Erlang starts no daemon that would stay behind.
_ERLANG_FLAGS = (
    "+sbwt none +sbwtdcpu none +sbwtdio none "
    "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
)


class RabbitMQ(Process):
    """A broker with its data in ``directory``. ``config`` lines are added to rabbitmq.conf."""

    @staticmethod
    def download() -> Path:
        return conda_tools(*_PACKAGE_SPECS)

    def __init__(self, directory: Path, *, config: Sequence[str] = ()) -> None:
        tools = self.download()
        self.directory = directory = directory.absolute()
        self.port, mapper_port = find_free_port(), find_free_port()
        self.auth = user, password = ("sandbox", secrets.token_hex(12))
        self.url = f"amqp://{user}:{password}@{HOST}:{self.port}/"
        self.env = {"RABBITMQ_URL": self.url}
        lines = [
            f"listeners.tcp.1 = {HOST}:{self.port}",
            f"distribution.listener.interface = {HOST}",
            f"default_user = {user}",
            f"default_pass = {password}",
            "log.console = true",
            "log.console.use_colors = off",
            "log.file = false",
            *config,
        ]
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "rabbitmq.conf").write_text("\n".join(lines) + "\n", encoding="utf-8")
        (directory / "plugins").write_text("[].\n")
        self._mapper = Process(
            "epmd",
            [tools / "epmd", "-address", HOST, "-port", str(mapper_port)],
            directory / "epmd.log",
            is_ready=lambda: is_listening(mapper_port),
        )
        variables = {
            "PATH": os.pathsep.join([str(tools), *os.get_exec_path()]),
            "HOME": str(directory),
            "ERL_CRASH_DUMP_SECONDS": "0",
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(mapper_port),
            "RABBITMQ_NODENAME": "sandbox@localhost",
            "RABBITMQ_DIST_PORT": str(find_free_port()),
            "RABBITMQ_CONF_ENV_FILE": str(directory / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(directory / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(directory / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(directory / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(directory / "data"),
            "RABBITMQ_LOG_BASE": str(directory / "logs"),
            "RABBITMQ_PID_FILE": str(directory / "pid"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": _ERLANG_FLAGS,
            # Makes the start script exec the broker, so that `pid` is the broker's own.
            "RUNNING_UNDER_SYSTEMD": "true",
        }
        super().__init__(
            "RabbitMQ",
            [tools / "rabbitmq-server"],
            directory / "rabbitmq.log",
            variables=variables,
            is_ready=lambda: "Server startup complete" in self.log(),
        )

    def launch(self) -> None:
        self._mapper.start()
        super().launch()

    def kill(self) -> None:
        super().kill()
        self._mapper.kill()
