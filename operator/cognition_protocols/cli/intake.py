"""``cognition-protocols intake``"""

from typing import Annotated

import typer
lazy import uvloop

from cognition_protocols.base.errors import InputError
from cognition_protocols.cli.store import create_store
lazy from cognition_protocols.intake.server import run_intake
lazy from cognition_protocols.intake.settings import IntakeSettings
lazy from cognition_protocols.runtime.logs import configure_logs

app = typer.Typer(add_completion=False)


@app.command()
def intake(
    host: Annotated[
        str | None, typer.Option(help="The address to listen on; by default 127.0.0.1.")
    ] = None,
    http_port: Annotated[
        int | None, typer.Option(help="The port of OTLP/HTTP; by default 4318.")
    ] = None,
    grpc_port: Annotated[
        int | None, typer.Option(help="The port of OTLP/gRPC; by default 4317.")
    ] = None,
    quiet_seconds: Annotated[
        float | None,
        typer.Option(help="Idle seconds before a session is analysed; by default 30."),
    ] = None,
    keep_days: Annotated[
        float | None,
        typer.Option(help="Days to keep received content; by default 30. Reports are kept."),
    ] = None,
    namespace: Annotated[
        list[str] | None,
        typer.Option(
            "--namespace",
            "-n",
            help="The namespace for new analyses; by default the current namespace. "
            "Repeat it to also rerun a changed session's analyses in other namespaces.",
        ),
    ] = None,
    all_namespaces: Annotated[
        bool,
        typer.Option(
            "--all-namespaces",
            "-A",
            help="Create analyses in the current namespace, and rerun them in all namespaces.",
        ),
    ] = False,
    queue: Annotated[
        bool,
        typer.Option(
            "--queue", help="Publish session ids to the direct worker's queue, without Kubernetes."
        ),
    ] = False,
) -> None:
    """Receive traces over OTLP, and request an analysis of each session when it is idle."""

    if queue and (namespace or all_namespaces):
        raise InputError(
            "--queue does not use Kubernetes, so it cannot be combined with a namespace option"
        )
    configure_logs()
    settings = IntakeSettings.load(
        intake_host=host,
        intake_http_port=http_port,
        intake_grpc_port=grpc_port,
        quiet_seconds=quiet_seconds,
        keep_days=keep_days,
    )
    uvloop.run(
        run_intake(
            create_store, settings, namespace or [], all_namespaces=all_namespaces, queue=queue
        )
    )
