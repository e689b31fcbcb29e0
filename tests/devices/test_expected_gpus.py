"""How a daemon knows that its node has GPUs, even if NVML shows none."""

from perfd.devices._pci import count_gpus
from perfd.protocol import read_boot_id
from perfd.server.openapi import EXAMPLE
from tests.support.processes import H100, FakeDriver


def test_only_nvidias_display_controllers_on_the_bus_count(tmp_path):
    devices = {
        "3D controller": ("0x10de", "0x030200"),
        "VGA controller": ("0x10de", "0x030000"),
        "NVSwitch": ("0x10de", "0x068000"),
        "the server's own VGA": ("0x1a03", "0x030000"),
    }
    for name, (vendor, kind) in devices.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "vendor").write_text(f"{vendor}\n")
        (tmp_path / name / "class").write_text(f"{kind}\n")
    (tmp_path / "unreadable").mkdir()
    assert (count_gpus(tmp_path), count_gpus(tmp_path / "no bus")) == (2, 0)


def test_a_rank_on_the_daemons_own_node_counts_and_one_elsewhere_does_not(serve):
    daemon = serve()
    before = int(daemon.scrape()("expected_gpus"))
    uuids = [FakeDriver.uuid(index) for index in range(before + 1)]
    rank = {**EXAMPLE, "device_name": H100, "device_uuids": uuids}
    for boot_id, expected in (("elsewhere", before), (read_boot_id(), before + 1)):
        assert (
            daemon.post({**rank, "run": boot_id, "client_id": boot_id, "boot_id": boot_id})[0]
            == 200
        )
        assert daemon.scrape()("expected_gpus") == expected
    assert serve("--no-gpu-metrics").scrape()("expected_gpus") is None
