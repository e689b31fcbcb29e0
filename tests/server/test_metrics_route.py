import gzip
import http.client

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from tests.support.series import Series
from tests.support.snapshots import ODD_NAMES, post, snapshot

OPENMETRICS = "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5"


def scrape(daemon, **headers):
    connection = http.client.HTTPConnection(daemon.address, timeout=10)
    connection.request("GET", "/metrics", headers=headers)
    response = connection.getresponse()
    body = response.read()
    connection.close()
    return body, response.headers


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_both_formats_have_the_same_series_with_or_without_gzip(serve, driver, encoding):
    daemon = serve(env=driver.set(count=1))
    for name in ODD_NAMES:
        post(daemon.address, snapshot(name, 10))
    texts = []
    for accept, content_type in (("*/*", "text/plain"), (OPENMETRICS, "application/openmetrics")):
        body, headers = scrape(daemon, **{"Accept": accept, "Accept-Encoding": encoding})
        assert headers["Content-Type"].startswith(content_type)
        assert headers.get("Content-Encoding", "identity") == encoding
        texts.append((gzip.decompress(body) if encoding == "gzip" else body).decode())

    def of_runs(samples):
        return {(s.name, *s.labels.values()) for s in samples if "run" in s.labels}

    strict = [s for family in text_string_to_metric_families(texts[1]) for s in family.samples]
    assert of_runs(strict) == of_runs(Series(texts[0]).samples)
    assert {s.labels["run"] for s in strict if s.name == "perfd_run_info"} == set(ODD_NAMES)


def test_the_daemon_exports_its_own_process(daemon):
    values = {sample.name: sample.value for sample in daemon.scrape().samples}
    assert 20 * 2**20 < values["process_resident_memory_bytes"] < 200 * 2**20
    assert values["process_cpu_seconds_total"] > 0
