"""``cognition-protocols serve``"""

import shlex
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from cognition_protocols.base.errors import InputError
from cognition_protocols.cli.console import print_message
from cognition_protocols.cli.options import (
    HarnessFiles,
    JudgeOption,
    Labels,
    NoCache,
    PricesFile,
    ProtocolFiles,
    ScoresFile,
    parse_labels,
)
lazy from cognition_protocols.analysis.pipeline import Pipeline
lazy from cognition_protocols.intake.settings import IntakeSettings
lazy from cognition_protocols.protocols.catalog import Catalog
lazy from cognition_protocols.queries.repository import ResultRepository
lazy from cognition_protocols.queries.stores import create_stored_results
lazy from cognition_protocols.queries.watched_files import WatchedFiles
lazy from cognition_protocols.results.monitors.spec import read_monitors
lazy from cognition_protocols.runtime.logs import configure_logs
lazy from cognition_protocols.serve.auth import format_link
lazy from cognition_protocols.serve.live_data import LiveDataDirectory
lazy from cognition_protocols.serve.server import Server
lazy from cognition_protocols.serve.settings import ServeSettings

app = typer.Typer(add_completion=False)

ServedPaths = Annotated[
    list[str] | None,
    typer.Argument(metavar="[PATH]...", help="Files or directories. By default, the graph."),
]
NoContent = Annotated[
    bool, typer.Option("--no-content", help="Serve results without any conversation.")
]


class FileOptions(NamedTuple):
    """The flags of ``serve`` and ``mcp`` that say how files are read and analysed."""

    protocol: Sequence[Path] | None
    judge: bool
    harness: Sequence[Path] | None
    prices: Path | None
    label: Sequence[str] | None
    scores: Path | None
    cache: bool

    def to_pipeline_options(self) -> dict[str, Any]:
        return {
            "protocol_files": self.protocol or (),
            "judge": self.judge,
            "harness_files": self.harness or (),
            "prices_file": self.prices,
        }

    def watch_files(self, paths: Sequence[str], **options: Any) -> WatchedFiles:
        labels = parse_labels(self.label)
        return WatchedFiles(
            paths, labels=labels, scores_file=self.scores, cache=self.cache, **options
        )


@app.command()
def serve(
    paths: ServedPaths = None,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Also receive and analyse traces, and keep them in an embedded store in DIR.",
        ),
    ] = None,
    otlp_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="With --data, the port of OTLP/HTTP; by default 4318."),
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="The address to listen on; by default 127.0.0.1.")
    ] = None,
    port: Annotated[int | None, typer.Option(help="By default 8484; 0 picks a free port.")] = None,
    behind_proxy: Annotated[
        bool,
        typer.Option("--behind-proxy", help="Require no token: a reverse proxy authenticates."),
    ] = False,
    no_auth: Annotated[
        bool,
        typer.Option("--no-auth", help="Require no token. Loopback only; any local user can read."),
    ] = False,
    no_content: NoContent = False,
    protocol: ProtocolFiles = None,
    judge: JudgeOption = False,
    harness: HarnessFiles = None,
    prices: PricesFile = None,
    label: Labels = None,
    scores: ScoresFile = None,
    monitor: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A ProtocolMonitor to show on the page. Repeatable."),
    ] = None,
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace", "-n", help="Let A2A create analyses here. By default, no Kubernetes."
        ),
    ] = None,
    no_cache: NoCache = False,
) -> None:
    """Serve a live page, an HTTP API, MCP and A2A.

    With --data, one process is also the intake and the operator. It stores the sessions of each
    PATH, and applies each --protocol file again whenever it changes.
    """

    configure_logs()
    settings = ServeSettings.load(
        serve_host=host,
        serve_port=port,
        serve_behind_proxy=behind_proxy or None,
        serve_auth=False if no_auth else None,
        serve_content=False if no_content else None,
        serve_namespace=namespace,
    )
    if settings.serve_namespace and paths:
        raise InputError(
            "--namespace cannot be combined with a PATH: the operator reads only the graph"
        )
    if settings.serve_namespace and data:
        raise InputError("--namespace cannot be combined with --data, which needs no operator")
    if otlp_port is not None and not data:
        raise InputError("--otlp-port needs --data")
    options = FileOptions(protocol, judge, harness, prices, label, scores, cache=not no_cache)
    repository = (
        _create_live_directory(data, paths, options, otlp_port, content=settings.serve_content)
        if data
        else create_repository(paths, options, content=settings.serve_content)
    )
    server = Server(repository, settings, read_monitors(monitor or ()))
    # uvicorn re-raises the signal after shutdown, which would otherwise kill the process.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, server.handle_exit)
    print_message(f"Serving {data or ', '.join(paths or ['the graph'])} at {server.url}")
    if server.generated_token:
        print_message(
            f"Sign in at {format_link(server.url, server.generated_token.get_secret_value())}"
        )
        print_message("API clients send the token in the header Authorization: Bearer TOKEN")
    if isinstance(repository, LiveDataDirectory):
        print_message("To send an agent's traces here, run this in its shell:")
        # Gemini CLI and Qwen Code read the standard endpoint, but would send gRPC to it.
        print_message(
            f"export OTEL_EXPORTER_OTLP_ENDPOINT={shlex.quote(repository.otlp_url)} "
            "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf "
            "GEMINI_TELEMETRY_OTLP_PROTOCOL=http QWEN_TELEMETRY_OTLP_PROTOCOL=http"
        )
    server.run_until_stopped()


def create_repository(
    paths: Sequence[str] | None, options: FileOptions, *, content: bool, data: Path | None = None
) -> ResultRepository:
    """Create a repository for ``paths``, or else for a store. The caller must enter it."""
    if paths and data:
        raise InputError("--data cannot be combined with a PATH")
    if paths:
        return options.watch_files(paths, content=content, **options.to_pipeline_options())
    if options.scores:
        raise InputError("--scores needs a PATH; for stored sessions, use `annotate` or `load`")
    for name in ("judge", "harness", "prices", "label"):
        if getattr(options, name):
            raise InputError(f"--{name} needs a PATH: stored sessions are analysed already")
    return create_stored_results(data, Catalog.load(options.protocol or ()), content=content)


def _create_live_directory(
    directory: Path,
    paths: Sequence[str] | None,
    options: FileOptions,
    otlp_port: int | None,
    *,
    content: bool,
) -> LiveDataDirectory:
    if (options.label or options.scores) and not paths:
        raise InputError("--label and --scores need a PATH; for other sessions, use `annotate`")
    pipeline = Pipeline.from_options(**options.to_pipeline_options())
    settings = IntakeSettings.load()
    files = None
    if paths:
        files = options.watch_files(
            paths, quiet_seconds=settings.quiet_seconds, marks_live=True, evaluate=False
        )
    return LiveDataDirectory(
        directory,
        pipeline,
        settings,
        otlp_port=settings.intake_http_port if otlp_port is None else otlp_port,
        protocol_files=options.protocol or (),
        files=files,
        content=content,
    )
