"""Turns one scrape's data into Prometheus's text format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from perfd.metrics.catalog import GROUPS, Scrape

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_FAMILIES = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily}


class _ScrapeCollector(Collector):
    """Builds its families anew, so that a run or GPU that is gone leaves no series behind."""

    def __init__(self, scrape: Scrape) -> None:
        self._scrape = scrape

    def collect(self) -> Iterator[Metric]:
        for group in GROUPS:
            subjects = list(group.subjects(self._scrape))
            for metric in group.metrics:
                family = _FAMILIES[metric.kind](
                    group.prefix + metric.name, metric.help, labels=group.labels + metric.labels
                )
                for subject_labels, subject in subjects:
                    for labels, value in metric.samples(subject):
                        if value is not None:
                            family.add_metric(subject_labels + labels, float(value))
                if family.samples:
                    yield family


def render(scrape: Scrape) -> bytes:
    registry = CollectorRegistry()
    registry.register(_ScrapeCollector(scrape))
    return generate_latest(registry)
