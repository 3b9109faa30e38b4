"""``cognition-protocols doctor``"""

import json
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Annotated
lazy import asyncio

import typer

from cognition_protocols.base.errors import Error
from cognition_protocols.base.formatting import escape_unprintable
from cognition_protocols.cli.options import TableOrJson, TableOrJsonOption
lazy from cognition_protocols.detection.harness_files import HarnessSettings, load_declarations
lazy from cognition_protocols.judge import JudgeService, JudgeSettings
lazy from cognition_protocols.kube.client import NoCluster, connect
lazy from cognition_protocols.kube.kinds import ANALYSES
lazy from cognition_protocols.kube.permissions import RequiredPermission, check_permissions
lazy from cognition_protocols.messaging.broker import probe_broker
lazy from cognition_protocols.messaging.settings import BrokerSettings
lazy from cognition_protocols.prices import PriceList, PriceSettings
lazy from cognition_protocols.protocols.catalog import Catalog
lazy from cognition_protocols.session import DeclaredTool
lazy from cognition_protocols.storage.neo4j.connection import Connection
lazy from cognition_protocols.storage.neo4j.settings import GraphSettings

app = typer.Typer(add_completion=False)


class _NotConfigured(Exception):
    """A check is skipped for lack of configuration. The message names the setting."""


@app.command()
def doctor(
    format: TableOrJsonOption = TableOrJson.TABLE,
    namespace: Annotated[
        str | None,
        typer.Option(
            "--namespace",
            "-n",
            help="The namespace of the analyses; by default the current namespace.",
        ),
    ] = None,
) -> None:
    """Check each configured connection. This sends one small request to the judge model."""

    check_functions: dict[str, Callable[[], Coroutine[None, None, str]]] = {
        "protocols": _check_protocols,
        "neo4j": _check_neo4j,
        "rabbitmq": _check_rabbitmq,
        "kubernetes": partial(_check_kubernetes, namespace),
        "judge": _check_judge,
    }
    if HarnessSettings.load().harness_file:
        check_functions["harness"] = _check_harness
    if PriceSettings.load().prices_file:
        check_functions["prices"] = _check_prices
    checks, exit_code = [], 0
    for name, check in check_functions.items():
        try:
            status, message = "ok", asyncio.run(check())
        except _NotConfigured as advice:
            status, message = "skipped", f"not configured; {advice}"
        except Error as error:
            status, message = "failed", str(error)
            exit_code = max(exit_code, error.exit_code)
        checks.append({"name": name, "status": status, "message": message})
        if format is TableOrJson.TABLE:
            print(f"{name:<12}{status:<9}{escape_unprintable(message)}", flush=True)
    if format is TableOrJson.JSON:
        print(json.dumps({"checks": checks}, indent=2))
    raise typer.Exit(exit_code)


async def _check_protocols() -> str:
    catalog = Catalog.load()
    counts = {
        name: len(metrics)
        for name, metrics in catalog.list_metrics_by_protocol().items()
        if metrics
    }
    return ", ".join(
        f"{name} ({counts[name]} metrics)" if name in counts else name
        for name in catalog.detectors.names()
    )


async def _check_prices() -> str:
    return "your own rates for " + ", ".join(rate.name for rate in PriceList.load().private)


async def _check_harness() -> str:
    names = (
        item.name if isinstance(item, DeclaredTool) else f"the list {item.heading!r}"
        for item in load_declarations()
    )
    return f"declares {', '.join(names)}"


async def _check_neo4j() -> str:
    settings = GraphSettings.load()
    if not settings.model_fields_set:
        raise _NotConfigured("set NEO4J_URI and NEO4J_AUTH")
    graph = Connection(settings)
    try:
        return await graph.check(writable=True)
    finally:
        await graph.close()


async def _check_rabbitmq() -> str:
    settings = BrokerSettings.load()
    if not settings.model_fields_set:
        raise _NotConfigured("set RABBITMQ_URL")
    return await probe_broker(settings)


async def _check_kubernetes(namespace: str | None) -> str:
    try:
        async with connect() as client:
            namespace = namespace or client.namespace
            await check_permissions(client, [RequiredPermission(ANALYSES, namespace, ["list"])])
            return f"{client.server} serves {ANALYSES.name} in namespace {namespace}"
    except NoCluster:
        raise _NotConfigured("set KUBECONFIG") from None


async def _check_judge() -> str:
    service = JudgeService(JudgeSettings.load())
    if not service.is_configured:
        raise _NotConfigured("set LLM_API_KEY to compute the judged metrics")
    return await asyncio.to_thread(service.probe)
