"""The real binding reads a stub of the driver's library."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from kiln.system.machine import probe
from kiln.system.usage import GpuMonitor, GpuUsage, network_bytes, read_gpus, read_usage
from tests.faults.runs import wait_until
from tests.runtime.nvml_stub import GB, Card, stub_environment, uuid_of

BUSY = Card(used_bytes=6 * GB, utilization=87, temperature=71, power_watts=310)


@pytest.fixture
def machine_with(monkeypatch):
    def set_up(*gpus, **options):
        for name, value in stub_environment(gpus, **options).items():
            monkeypatch.setenv(name, value)

    return set_up


def test_each_gpu_gives_what_it_reports(machine_with):
    machine_with(Card(error=15), BUSY, Card(utilization=-1, power_watts=-1))
    busy, partial = read_gpus()
    assert busy == GpuUsage(
        index=1,
        name=BUSY.name,
        uuid=uuid_of(1),
        utilization=0.87,
        used_bytes=6 * GB,
        total_bytes=24 * GB,
        temperature_celsius=71,
        power_watts=310,
    )
    assert (partial.utilization, partial.power_watts, partial.temperature_celsius) == (None, None, 35)


def test_only_the_visible_gpus_are_followed(machine_with, monkeypatch):
    machine_with(Card(), BUSY)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with closing(GpuMonitor(probe().gpus)) as monitor:
        assert [(gpu.index, gpu.utilization) for gpu in wait_until(monitor.latest, "a reading")] == [(1, 0.87)]


def test_a_hung_driver_gives_no_reading_and_holds_nobody(machine_with, monkeypatch):
    machine_with(BUSY)
    gpus = probe().gpus
    machine_with(BUSY, hang=True)
    monkeypatch.setenv("KILN_CHECK_TIMEOUT", "0.3")
    with closing(GpuMonitor(gpus)) as monitor:
        assert gpus and read_gpus() == monitor.latest() == ()


def test_the_network_is_counted_without_loopback(monkeypatch):
    counts = {"lo": (7, 7), "eth0": (100, 20), "ib0": (3, 4)}
    counters = {name: SimpleNamespace(bytes_recv=each[0], bytes_sent=each[1]) for name, each in counts.items()}
    monkeypatch.setattr("psutil.net_io_counters", lambda pernic: counters)
    assert network_bytes() == (103, 24)


def test_this_container_is_within_its_limits():
    usage = read_usage()
    assert 0 < usage.memory_bytes <= usage.memory_limit_bytes
    assert 0 < usage.cpu_seconds <= read_usage().cpu_seconds
