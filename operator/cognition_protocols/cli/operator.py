"""``cognition-protocols operator``"""

from typing import Annotated

import typer
lazy import uvloop

lazy from cognition_protocols.kube.operator import OperatorOptions, run_operator
lazy from cognition_protocols.kube.shards import Shard
lazy from cognition_protocols.runtime.logs import configure_logs

app = typer.Typer(add_completion=False)


@app.command()
def operator(
    namespace: Annotated[
        list[str] | None,
        typer.Option(
            "--namespace",
            "-n",
            help="A namespace to watch; by default the current namespace. Repeatable.",
        ),
    ] = None,
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="Serve every namespace.")
    ] = False,
    shards: Annotated[int, typer.Option(help="The number of operator shards.")] = 1,
    shard: Annotated[int, typer.Option(help="This operator's shard index, from 0.")] = 0,
    leader_elect: Annotated[
        bool, typer.Option(help="Work only while holding the shard's Lease.")
    ] = True,
    lease_name: Annotated[
        str, typer.Option(help="The Lease's name. The shard index is appended.")
    ] = "cognition-protocols-operator",
    lease_namespace: Annotated[
        str | None,
        typer.Option(
            help="The Lease's namespace; by default the first --namespace in alphabetical order, "
            "or else the current one."
        ),
    ] = None,
) -> None:
    """Run the analyses that ProtocolAnalysis resources request."""

    configure_logs()
    assignment = OperatorOptions(
        namespaces=namespace or [],
        all_namespaces=all_namespaces,
        shard=Shard(shard, shards),
        leader_elect=leader_elect,
        lease_name=lease_name,
        lease_namespace=lease_namespace,
    )
    uvloop.run(run_operator(assignment))
