// Sends the spans on stdin anew through the Node SDK: `node send.js http|proto|grpc URL`.
import { json } from "node:stream/consumers";
import { ROOT_CONTEXT, trace } from "@opentelemetry/api";
import { BatchSpanProcessor, TracerProvider } from "@opentelemetry/sdk-trace";

const [transport, url] = process.argv.slice(2);
const { OTLPTraceExporter } = await import(`@opentelemetry/exporter-trace-otlp-${transport}`);
const exporter = new OTLPTraceExporter({ url, compression: "gzip", timeoutMillis: 60_000 });
const processor = new BatchSpanProcessor({ exporter, maxExportBatchSize: 16 });
const provider = new TracerProvider({ spanProcessors: [processor] });
const tracer = provider.getTracer("test");
const spans = await json(process.stdin);

const time = (nanoseconds) => new Date(Number(BigInt(nanoseconds) / 1_000_000n));

function run(parentId, context) {
  for (const spanData of spans.filter((span) => span.parentSpanId === parentId)) {
    const attributes = Object.fromEntries(
      spanData.attributes.map(({ key, value }) => [key, value.stringValue ?? Number(value.intValue)]),
    );
    const startTime = time(spanData.startTimeUnixNano);
    const span = tracer.startSpan(spanData.name, { attributes, startTime }, context);
    run(spanData.spanId, trace.setSpan(context, span));
    span.end(time(spanData.endTimeUnixNano));
  }
}

run("", ROOT_CONTEXT);
await provider.shutdown();
