"""``cognition-protocols sandbox``"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from cognition_protocols.cli.console import print_message
lazy from cognition_protocols.sandbox.command import run_in_sandbox, run_until_signal
lazy from cognition_protocols.sandbox.process import StartFailed

app = typer.Typer(add_completion=False, no_args_is_help=True)


@app.callback()
def sandbox() -> None:
    """Run real local servers for testing, without containers."""


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...", help="The command to run.")],
    bare: Annotated[
        bool, typer.Option("--bare", help="Start only Kubernetes, Neo4j and RabbitMQ.")
    ] = False,
) -> None:
    """Run a command beside Kubernetes, Neo4j, RabbitMQ, the operator, the bridge and the intake.

    The command gets KUBECONFIG, NEO4J_URI, NEO4J_AUTH, RABBITMQ_URL, OTEL_EXPORTER_OTLP_ENDPOINT,
    OTLP_GRPC_ENDPOINT and kubectl. Its exit code is passed on.
    """

    with _print_log_on_failure():
        exit_code = run_in_sandbox(command, bare=bare)
    raise typer.Exit(exit_code)


@app.command()
def up(
    data: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep sessions, reports and resources in this directory."),
    ] = None,
) -> None:
    """Start the services of `run` plus `serve`, print how to connect, and run until Ctrl-C."""

    with _print_log_on_failure():
        run_until_signal(data and data.expanduser())


@contextmanager
def _print_log_on_failure() -> Iterator[None]:
    try:
        yield
    except StartFailed as failure:
        for line in failure.tail.splitlines():
            print_message(f"  {line}")
        raise
