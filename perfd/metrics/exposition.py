"""Writes one scrape's data with prometheus-client."""

import gzip
import math
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.exposition import choose_encoder, gzip_accepted
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from perfd._compat import forward
from perfd.metrics.catalog import GROUPS, Scrape

_FAMILIES = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily}
_GZIP_LEVEL = 1  # the fastest. A scrape repeats itself, so it still shrinks a lot


class ScrapeCollector(Collector):
    """Yields the catalog's metrics for one scrape. What is unknown or gone has no series."""

    def __init__(self, scrape: Scrape) -> None:
        self._scrape = scrape

    def collect(self) -> Iterator[Metric]:
        for group in GROUPS:
            subjects = list(group.subjects(self._scrape))
            for metric in group.metrics:
                name, label_names = group.prefix + metric.name, group.labels + metric.labels
                family = _FAMILIES[metric.kind](name, metric.help, labels=label_names)
                for subject_labels, subject in subjects:
                    for labels, value in metric.samples(subject):
                        if value is not None and math.isfinite(value):
                            family.add_metric(subject_labels + labels, value)
                if family.samples:
                    yield family


def render(scrape: Scrape) -> bytes:
    """Write the catalog's metrics alone, in Prometheus's text format."""
    return generate_latest(ScrapeCollector(scrape))


def negotiate(scrape: Scrape, accept: str, accept_encoding: str) -> tuple[bytes, dict[str, str]]:
    """Return the body and headers of `/metrics`, in the format that the request's headers ask for.

    The body also has this process's `process_*` series.
    """
    registry = CollectorRegistry()
    registry.register(ScrapeCollector(scrape))
    ProcessCollector(registry=registry)
    encode, content_type = choose_encoder(accept)
    body = encode(registry)
    headers = {"Content-Type": content_type, "Vary": "Accept, Accept-Encoding"}
    if gzip_accepted(accept_encoding):
        return gzip.compress(body, _GZIP_LEVEL), {**headers, "Content-Encoding": "gzip"}
    return body, headers


forward(__name__)
