"""``cognition-protocols-worker-cli``: the flags, variables and exit codes of the old worker."""

import math
import os
from pathlib import Path
from typing import Annotated

import typer
lazy import uvloop

from cognition_protocols.cli.main import run_command
from cognition_protocols.cli.options import FeedbackQueue, InputQueue, OutputQueues, ProtocolFiles
lazy from cognition_protocols.messaging.settings import (
    BrokerSettings,
    QueueSettings,
    WorkerSettings,
)
lazy from cognition_protocols.messaging.worker import run_without_broker, run_worker
lazy from cognition_protocols.runtime.logs import configure_logs

# AMQP has 16 bits for the number of unacknowledged messages.
_MAX_INFLIGHT = 65535

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command(context_settings={"help_option_names": ["-h", "--help"]})
def worker(
    rabbitmq_url: Annotated[
        str | None, typer.Option(help="The broker. By default RABBITMQ_URL, or RABBITMQ_HOST.")
    ] = None,
    input_queue: InputQueue = None,
    output_queue: OutputQueues = None,
    feedback_queue: FeedbackQueue = None,
    protocol: ProtocolFiles = None,
    max_sessions: Annotated[
        int, typer.Option(help="Exit after this many analyses; -1 for never.")
    ] = -1,
    max_inflight_messages: Annotated[
        int,
        typer.Option(
            help="Concurrent messages; -1 for one per CPU. MAX_INFLIGHT_MESSAGES overrides it."
        ),
    ] = -1,
    run_once: Annotated[
        bool, typer.Option("--run-once", help="Handle --input, with no broker, and exit.")
    ] = False,
    source: Annotated[
        str | None, typer.Option("--input", help="A message or an array of them: a file, or JSON.")
    ] = None,
    output: Annotated[Path | None, typer.Option(help="The file that --run-once writes.")] = None,
    test: Annotated[bool, typer.Option("--test", help="Print a test message and exit.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Log at DEBUG level.")] = False,
) -> None:
    """Analyse the sessions named by queue messages, without Kubernetes."""
    if test:
        print("I'm Alive")
        return
    if run_once and not (source and output):
        raise typer.BadParameter("--run-once needs --input and --output")

    configure_logs("DEBUG" if debug else None)
    if run_once and source and output:
        uvloop.run(run_without_broker(source, output, protocol or ()))
        return

    concurrency = _resolve_concurrency(
        max_inflight_messages, WorkerSettings.load().max_inflight_messages
    )
    broker = BrokerSettings.load().with_url(rabbitmq_url)
    settings = QueueSettings.load()
    queues = settings.resolve_queues(input_queue, output_queue, feedback_queue)
    session_limit = math.inf if max_sessions < 0 else max_sessions

    uvloop.run(
        run_worker(
            broker,
            settings,
            queues,
            concurrency=concurrency,
            max_sessions=session_limit,
            protocol_files=protocol or (),
        )
    )


def _resolve_concurrency(flag_value: int, env_value: int | None) -> int:
    concurrency = flag_value if env_value is None else env_value
    if concurrency == -1:
        return os.process_cpu_count() or 1
    if not 1 <= concurrency <= _MAX_INFLIGHT:
        name = "--max-inflight-messages" if env_value is None else "MAX_INFLIGHT_MESSAGES"
        raise typer.BadParameter(f"{name} must be -1, or from 1 to {_MAX_INFLIGHT}")
    return concurrency


def main() -> None:
    run_command(app, exit_code=1)
