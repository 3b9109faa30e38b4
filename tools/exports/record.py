"""Record one scripted run with each tracing product's SDK, in the product's export formats.

`make record-exports` runs this with an empty environment, in a separate network namespace.
"""

import asyncio
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from aiohttp import web

from tools.exports import team
from tools.harnesses.catalog import RECORDINGS as HARNESS_RECORDINGS
from tools.harnesses.model import server
from tools.harnesses.model.script import Script
from tools.harnesses.programs.deep_agents import HARNESS
from tools.harnesses.scenarios import build_scenario

RECORDINGS = Path(__file__).resolve().parents[2] / "tests" / "exports" / "recordings"
_PORT, _PHOENIX = 8100, "http://127.0.0.1:6006"
_URL = f"http://127.0.0.1:{_PORT}"
_received: dict[str, list[bytes]] = {}


def _langsmith():
    """Yield the runs that the SDK sends, without the fields that the hosted server adds."""
    from langchain_core.tracers import LangChainTracer
    from langsmith import Client

    client = Client(_URL, api_key="unused", auto_batch_tracing=False, omit_traced_runtime_info=True)
    team.run(_URL, [LangChainTracer(client=client)])
    runs = {}
    for path, bodies in _received.items():
        for payload in map(json.loads, bodies):
            run = runs.setdefault(payload.get("id") or path.rpartition("/")[2], {})
            run |= {key: value for key, value in payload.items() if value is not None}
    yield "langsmith-runs.jsonl", "\n".join(map(json.dumps, runs.values()))


def _langfuse():
    """Yield the spans that the SDK sends. The server needs ClickHouse, Postgres, Redis and S3."""
    from langfuse import Langfuse
    from langfuse.langchain import CallbackHandler

    client = Langfuse(public_key="unused", secret_key="unused", base_url=_URL)
    team.run(_URL, [CallbackHandler()])
    client.flush()
    yield "langfuse-sdk.pb", b"".join(_received["/api/public/otel/v1/traces"])


def _mlflow():
    import mlflow

    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    mlflow.langchain.autolog()
    team.run(_URL, [])
    mlflow.flush_trace_async_logging()
    yield "mlflow-trace.json", mlflow.get_trace(mlflow.get_last_active_trace_id()).to_json()
    yield "mlflow-frame.json", mlflow.search_traces().to_json(orient="records", default_handler=str)


def _mlflow_otlp():
    os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = f"{_URL}/v1/traces"
    os.environ["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] = "http/protobuf"
    import mlflow
    from mlflow.tracing.provider import provider

    mlflow.langchain.autolog()
    team.run(_URL, [])
    provider.get().force_flush()
    yield "mlflow-sdk.pb", b"".join(_received["/v1/traces"])


def _run_with_openinference(exporter):
    from openinference.instrumentation.langchain import LangChainInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    LangChainInstrumentor().instrument(tracer_provider=provider)
    team.run(_URL, [])
    provider.shutdown()


def _zipkin():
    from opentelemetry.exporter.zipkin.json import ZipkinExporter

    _run_with_openinference(ZipkinExporter(endpoint=f"{_URL}/api/v2/spans"))
    yield "zipkin.json", b"\n".join(_received["/api/v2/spans"])


def _phoenix():
    import httpx
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from phoenix.client import Client

    with subprocess.Popen([Path(sys.executable).with_name("phoenix"), "serve"]) as phoenix:
        try:
            while phoenix.poll() is None and not _is_up(httpx):
                time.sleep(1)
            _run_with_openinference(OTLPSpanExporter(f"{_PHOENIX}/v1/traces"))
            # Phoenix responds before it has stored the spans.
            time.sleep(10)
            spans = Client(base_url=_PHOENIX).spans
            yield "phoenix-spans.json", json.dumps(spans.get_spans(project_identifier="default"))
            frame = spans.get_spans_dataframe(project_identifier="default")
            yield "phoenix-frame.jsonl", frame.to_json(orient="records", lines=True)
            as_otlp = httpx.get(f"{_PHOENIX}/v1/projects/default/spans/otlpv1")
            yield "phoenix-otlp.json", as_otlp.raise_for_status().text
        finally:
            phoenix.terminate()


def _is_up(httpx) -> bool:
    try:
        return httpx.get(f"{_PHOENIX}/healthz").is_success
    except httpx.TransportError:
        return False


def _collector():
    """Yield collector files of a Gemini CLI run, which has prompts in log records, and a metric."""
    metric = {"name": "turns", "sum": {"dataPoints": [{"asInt": "1"}]}}
    requests = (HARNESS_RECORDINGS / "gemini-cli/used/otel.jsonl").read_text("utf-8")
    requests += json.dumps({"resourceMetrics": [{"scopeMetrics": [{"metrics": [metric]}]}]})
    compressions = {
        "": [],
        "-zstd": ["-compression=zstd"],
        "-native": ["-compression=zstd", "-native"],
    }
    for encoding in ("json", "proto"):
        for suffix, flags in compressions.items():
            name = f"collector-{encoding}{suffix}"
            command = [Path(sys.executable).with_name("collector"), f"-path={name}", *flags]
            subprocess.run([*command, f"-format={encoding}"], input=requests.encode(), check=True)
            yield name, Path(name).read_bytes()


_PRODUCTS = (_langsmith, _langfuse, _mlflow, _mlflow_otlp, _zipkin, _phoenix, _collector)


@web.middleware
async def _capture_traces(request, handler):
    if request.method == "GET" or request.path.endswith("/completions"):
        return await handler(request)
    _received.setdefault(request.path, []).append(await request.read())
    return web.Response()


async def _record_product(product) -> None:
    app = server.create_app(Script(HARNESS, build_scenario(HARNESS, "subagent")))
    app.middlewares.append(_capture_traces)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", _PORT).start()
    await asyncio.to_thread(_save_exports, product())
    await runner.cleanup()


def _save_exports(exports) -> None:
    RECORDINGS.mkdir(exist_ok=True)
    for name, content in exports:
        data = content.encode() if isinstance(content, str) else content
        # Mask paths with text of the same length, since protobuf strings are length-prefixed.
        for path in (str(Path.cwd()), str(RECORDINGS.parents[2])):
            for path_variant in (path, path.replace("/", r"\/")):
                data = data.replace(path_variant.encode(), b"x" * len(path_variant))
        Path(RECORDINGS, f"{name}.gz").write_bytes(gzip.compress(data, mtime=0))


def _main(names: list[str]) -> None:
    products = {product.__name__[1:]: product for product in _PRODUCTS}
    if len(names) == 1:
        with tempfile.TemporaryDirectory() as directory:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            os.environ["HOME"] = directory
            os.chdir(directory)
            asyncio.run(_record_product(products[names[0]]))
        return
    # The SDKs patch LangChain and set the global tracer, so each gets a process.
    for name in names or products:
        subprocess.run([sys.executable, "-m", __spec__.name, name], check=True)


if __name__ == "__main__":
    _main(sys.argv[1:])
