"""Reads the samples of a Prometheus collector."""


def collect_samples(collector):
    """Return sample values, keyed by (name without the project prefix, *label values)."""
    return {
        (sample.name.removeprefix("cognition_protocols_"), *sample.labels.values()): sample.value
        for family in collector.collect()
        for sample in family.samples
    }
