import pytest

from torchkiln.launch import metrics_options

ON_LOOPBACK = ["--publish=127.0.0.1:8000:8000", "--env=KILN_METRICS_ADDRESS=0.0.0.0"]


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("train", []),
        ("train --metrics-port 8000", ON_LOOPBACK),
        ("train --metrics-port=8000 --metrics-address 0.0.0.0", ["--publish=8000:8000"]),
        ("train --metrics-port 1:2", []),
    ],
)
def test_the_port_is_published_on_the_requested_address(command, options):
    assert metrics_options(command.split()) == options


def test_the_environment_variable_publishes_the_port_too(monkeypatch):
    monkeypatch.setenv("KILN_METRICS_PORT", "8000")
    assert metrics_options(["train"]) == ON_LOOPBACK
