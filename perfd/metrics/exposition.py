"""Writes one scrape's data with prometheus-client."""

import gzip
import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.exposition import choose_encoder, gzip_accepted
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from perfd._compat import forward
from perfd.accounting._incremental import Incremental
from perfd.metrics.catalog import GROUPS, Scrape

_FAMILIES = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily}
_GZIP_LEVEL = 1  # the fastest. A scrape repeats itself, so it still shrinks a lot
_PROCESS = ProcessCollector(registry=None)


@dataclass
class _Collected(Collector):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def collect(scrape: Scrape) -> Iterator[Metric]:
    """Yield the catalog's metrics for one scrape. What is unknown or gone has no series."""
    for group in GROUPS:
        subjects = [
            (dict(zip(group.labels, labels, strict=True)) | group.more_labels(subject), subject)
            for labels, subject in group.subjects(scrape)
        ]
        for metric in group.metrics:
            name = group.prefix + metric.name
            family = _FAMILIES[metric.kind](name, metric.help)
            for subject_labels, subject in subjects:
                for labels, value in metric.samples(subject):
                    if value is None or not math.isfinite(value):
                        continue
                    if not isinstance(labels, dict):
                        labels = dict(zip(metric.labels, labels, strict=True))
                    family.add_sample(name, subject_labels | labels, value)
            if family.samples:
                yield family


def render(scrape: Scrape) -> bytes:
    """Write the catalog's metrics alone, in Prometheus's text format."""
    return generate_latest(_Collected(collect(scrape)))


def negotiate(
    scrape: Scrape, accept: str, accept_encoding: str
) -> Incremental[tuple[bytes, dict[str, str]]]:
    """Write the body and headers of `/metrics`, in the format that the request asks for.

    The body also has this process's `process_*` series. It is written one metric at a time, so
    that a large scrape does not hold up the trainers' snapshots.
    """
    encode, content_type = choose_encoder(accept)
    headers = {"Content-Type": content_type, "Vary": "Accept, Accept-Encoding"}
    body = io.BytesIO()
    output: io.BufferedIOBase = body
    if gzip_accepted(accept_encoding):
        headers["Content-Encoding"] = "gzip"
        output = gzip.GzipFile(fileobj=body, mode="wb", compresslevel=_GZIP_LEVEL)
    ending = encode(_Collected([]))  # OpenMetrics ends with a marker
    for family in chain(collect(scrape), _PROCESS.collect()):
        output.write(encode(_Collected([family])).removesuffix(ending))
        yield
    output.write(ending)
    if output is not body:
        output.close()
    return body.getvalue(), headers


forward(__name__)
