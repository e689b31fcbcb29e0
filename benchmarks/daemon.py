"""A real `perfd serve` under simulated ranks: as a sidecar, for a large run, beside Pushgateway.

The daemon has no --records. Each rank has its own connection, and sends a snapshot with every kind
of timing but phases. The scraper asks for OpenMetrics with gzip. CPU time is taken over one minute,
after the ranks' histories are full. Memory is the peak resident size.

docs/performance.md has the machine and the main figures. Others:

- Of a sidecar's series, 416 are perfd_gpu_*.
- With 4,096 ranks, the longest wait for a reply is 3.5 s. The ranks skip 0.4% of their snapshots
  while they wait, or a third when the machine is slow. That loses nothing, because the next
  snapshot has the running totals.
- The same with --no-rank-metrics takes 99% of a core and 207 MiB. A scrape has 4,213 series, and
  takes up to 2.2 s. The longest wait is 1.1 s, and no snapshot is skipped.
- With 1,024 ranks, the daemon takes 1,025 snapshots in a CPU-second. Pushgateway takes 15 pushes
  of 16 series, or 4,017 without its consistency check.
- At its limit of 20,000 processes, the daemon takes 1.5 GiB between scrapes. A scrape has 426 MiB.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.load import (
    Scraper,
    Senders,
    cpu_seconds,
    perfd_serve,
    play,
    posting,
    process,
    request,
)
from benchmarks.ranks import MFU, Job
from benchmarks.targets import main, note, target
from perfd.server.settings import Settings
from tests.support.processes import ROOT, free_port, wait_for
from tests.support.processes import request as ask
from tests.support.series import Series
from tests.support.snapshots import snapshot

FULL_AFTER, MEASURED = 35, 30  # intervals. By the first, each rank's history has its full size


def peak_mib(pid):
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else psutil.Process(pid).memory_info().rss / 2**20


def scraped_run(ranks, *flags, env=None):
    with perfd_serve(*flags, env=env) as daemon:
        job, senders, pid = Job(ranks), Senders(daemon.address, ranks), daemon.process.pid
        scraper, began_at = Scraper(daemon.address), time.monotonic()
        scraper.start()
        play(senders, job, 0, FULL_AFTER, began_at)
        before, since = cpu_seconds(pid), time.monotonic()
        play(senders, job, FULL_AFTER, MEASURED, began_at)
        core = (cpu_seconds(pid) - before) / (time.monotonic() - since)
        scraper.stop()
        senders.drain()
        senders.close()
        series = Series(scraper.text.decode())
        assert abs(series("run_mfu_ratio") - MFU) < 1e-6
        assert series("run_coverage_ratio") == 1
        note("Series", len(series.samples))
        return core, peak_mib(pid), senders, [s for s in scraper.scrapes if s[0] > since], series


def sidecar():
    """8 GPUs of the stand-in driver and 8 ranks, scraped every 15 s"""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, ROOT / "tests/fakenvml/build.py", folder],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        env = {"LD_LIBRARY_PATH": folder, "FAKENVML_COUNT": 8}
        core, mib, *_, series = scraped_run(8, env=env)
    for prefix in ("gpu_", "rank_"):
        note(
            f"  perfd_{prefix}*", sum(s.name.startswith(f"perfd_{prefix}") for s in series.samples)
        )
    target("CPU, % of a core", 100 * core, below=1)
    target("Peak resident size, MiB", mib, below=70)


def large(*flags):
    """One daemon and 4,096 ranks, scraped every 15 s"""
    core, mib, senders, scrapes, _ = scraped_run(4096, *flags)
    refused = sum(not is_taken for *_, is_taken in senders.replies)
    target(f"Refused, of {len(senders.replies):,}", refused, below=1)
    note("Not sent, because the previous reply took over an interval", senders.skipped)
    target("CPU, % of a core", 100 * core, below=100)
    target("Peak resident size, MiB", mib, below=250)
    note("Slowest scrape, s", max(end - start for start, end in scrapes))
    during = [wait for at, wait, _ in senders.replies if any(a < at < b for a, b in scrapes)]
    note("Snapshots a second during scrapes", len(during) / sum(b - a for a, b in scrapes))
    note("Longest wait for a reply, s", max(wait for _, wait, _ in senders.replies))


def large_without_ranks():
    """The same with --no-rank-metrics"""
    large("--no-rank-metrics")


def flood():
    """A daemon that is sent twice its limit of processes, with every name and list at its limit"""
    most, text = Settings.max_ranks, "x" * 240
    stages = [{"name": f"{n}{text}", "done": 1, "total": 9, "seconds": 1} for n in range(16)]
    names = dict.fromkeys(("host", "boot_id", "launch_id", "tag", "device_name"), text)
    fields = {**names, "stages": stages, "device_uuids": [text] * 64, "world": most}
    with perfd_serve() as daemon:
        senders = Senders(daemon.address, 1)
        for number in range(2 * most):
            body = snapshot(f"{number // 5}{text}", 1, rank=number % 5, **fields)
            senders.send(0, posting(json.dumps(body).encode()))
            senders.drain()
        senders.close()
        refused = sum(not is_taken for *_, is_taken in senders.replies)
        target(f"Taken beyond the limit of {most:,}", most - refused, below=1)
        target("Peak resident size, MiB", peak_mib(daemon.process.pid), below=2000)
        text = ask(daemon.address, "/metrics", timeout=120)[1]
        scraped = f"With a scrape of {len(text) / 2**20:.0f} MiB"
        target(scraped, peak_mib(daemon.process.pid), below=4000)


def _perfd_rate(ranks):
    with perfd_serve() as daemon:
        job, senders, began_at = Job(ranks), Senders(daemon.address, ranks), time.monotonic()
        play(senders, job, 0, 5, began_at)
        before, count = cpu_seconds(daemon.process.pid), len(senders.replies)
        play(senders, job, 5, 10, began_at)
        senders.drain()
        assert all(is_taken for *_, is_taken in senders.replies)
        rate = (len(senders.replies) - count) / (cpu_seconds(daemon.process.pid) - before)
        senders.close()
        return rate


def _pushgateway_rate(ranks, pushes, *flags):
    """Each push has the 16 series that perfd exports for a rank."""
    address = f"127.0.0.1:{free_port()}"
    body = "".join(f"# TYPE m{n} gauge\nm{n} {n}.5\n" for n in range(16)).encode()
    command = ["prometheus-pushgateway", f"--web.listen-address={address}", "--persistence.file="]
    with process(*command, *flags) as gateway:
        wait_for(lambda: psutil.Process(gateway.pid).net_connections())
        senders = Senders(address, ranks)

        def push(count):
            for number in range(count):
                path = f"/metrics/job/bench/rank/{number % ranks}"
                senders.send(number % ranks, request("PUT", path, "text/plain", body))
                senders.drain()

        push(ranks)
        before = cpu_seconds(gateway.pid)
        push(pushes)
        assert all(is_taken for *_, is_taken in senders.replies)
        rate = pushes / (cpu_seconds(gateway.pid) - before)
        senders.close()
        return rate


def ingest():
    """Snapshots or pushes in a CPU-second, with 1,024 ranks"""
    ours, checked = _perfd_rate(1024), _pushgateway_rate(1024, 200)
    note("perfd", ours)
    note("Pushgateway", checked)
    unchecked = _pushgateway_rate(1024, 10_000, "--push.disable-consistency-check")
    note("Pushgateway without its consistency check", unchecked)
    note("perfd over Pushgateway", ours / checked)


if __name__ == "__main__":
    main(sidecar, large, large_without_ranks, ingest, flood)
