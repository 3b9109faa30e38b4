// Passes lines of OTLP/JSON from standard input through the Collector's file exporter.
package main

import (
	"bufio"
	"bytes"
	"context"
	"flag"
	"log"
	"os"

	"github.com/open-telemetry/opentelemetry-collector-contrib/exporter/fileexporter"
	"go.opentelemetry.io/collector/component"
	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/exporter/exportertest"
	"go.opentelemetry.io/collector/featuregate"
	"go.opentelemetry.io/collector/pdata/plog"
	"go.opentelemetry.io/collector/pdata/pmetric"
	"go.opentelemetry.io/collector/pdata/ptrace"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func main() {
	factory := fileexporter.NewFactory()
	config := factory.CreateDefaultConfig().(*fileexporter.Config)
	config.Rotation = nil
	flag.StringVar(&config.Path, "path", "", "the file to write")
	flag.StringVar(&config.FormatType, "format", "json", "json or proto")
	flag.StringVar(&config.Compression, "compression", "", "zstd or nothing")
	native := flag.Bool("native", false, "compress the whole file, not each request")
	flag.Parse()
	check(featuregate.GlobalRegistry().Set("exporter.file.nativeCompression", *native))

	ctx, settings := context.Background(), exportertest.NewNopSettings(factory.Type())
	traces := must(factory.CreateTraces(ctx, settings, config))
	logs := must(factory.CreateLogs(ctx, settings, config))
	metrics := must(factory.CreateMetrics(ctx, settings, config))
	for _, each := range []component.Component{traces, logs, metrics} {
		check(each.Start(ctx, componenttest.NewNopHost()))
		defer func() { check(each.Shutdown(ctx)) }()
	}
	lines := bufio.NewScanner(os.Stdin)
	lines.Buffer(nil, 1<<28)
	for lines.Scan() {
		switch line := lines.Bytes(); {
		case bytes.HasPrefix(line, []byte(`{"resourceSpans"`)):
			check(traces.ConsumeTraces(ctx, must((&ptrace.JSONUnmarshaler{}).UnmarshalTraces(line))))
		case bytes.HasPrefix(line, []byte(`{"resourceLogs"`)):
			check(logs.ConsumeLogs(ctx, must((&plog.JSONUnmarshaler{}).UnmarshalLogs(line))))
		default:
			check(metrics.ConsumeMetrics(ctx, must((&pmetric.JSONUnmarshaler{}).UnmarshalMetrics(line))))
		}
	}
	check(lines.Err())
}
