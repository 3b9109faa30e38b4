"""``cognition-protocols bridge``"""

from typing import Annotated

import typer
lazy import uvloop

from cognition_protocols.cli.options import FeedbackQueue, InputQueue, OutputQueues
lazy from cognition_protocols.messaging.bridge import run_bridge
lazy from cognition_protocols.messaging.settings import QueueSettings
lazy from cognition_protocols.runtime.logs import configure_logs

app = typer.Typer(add_completion=False)


@app.command()
def bridge(
    namespace: Annotated[
        list[str] | None,
        typer.Option(
            "--namespace",
            "-n",
            help="The namespace for new analyses; by default the current namespace. "
            "Repeat it to also publish the outcomes of analyses in other namespaces.",
        ),
    ] = None,
    all_namespaces: Annotated[
        bool,
        typer.Option(
            "--all-namespaces",
            "-A",
            help="Create analyses in the current namespace, and publish outcomes from all.",
        ),
    ] = False,
    input_queue: InputQueue = None,
    output_queue: OutputQueues = None,
    feedback_queue: FeedbackQueue = None,
) -> None:
    """Turn queue messages into ProtocolAnalysis resources, and publish their outcomes."""

    configure_logs()
    settings = QueueSettings.load()
    queues = settings.resolve_queues(input_queue, output_queue, feedback_queue)
    uvloop.run(run_bridge(settings, queues, namespace or [], all_namespaces=all_namespaces))
