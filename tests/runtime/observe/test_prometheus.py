"""A real Prometheus scrapes a real run. The GPUs are those of the driver's stub."""

import json
import socket
import subprocess
import urllib.request
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from kiln.settings import Settings
from kiln.trainer.fit import fit
from tests.faults.runs import Run, free_port, wait_until
from tests.runtime.nvml_stub import GB, Card, stub_environment
from tests.runtime.toy import Toy
from tests.runtime.training import CPU, read_events

MONITORING = Path(__file__).parents[3] / "monitoring"
pytestmark = [pytest.mark.ci, pytest.mark.xdist_group("prometheus")]


def get(url):
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        return reply.read().decode()
    return ""


@pytest.fixture(scope="module")
def scraped(tmp_path_factory):
    folder, run_port, own_port = tmp_path_factory.mktemp("prometheus"), free_port(), free_port()
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"]["scrape_interval"], config["rule_files"] = "1s", [str(MONITORING / "alerts.yml")]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{run_port}"]}]
    (folder / "prometheus.yml").write_text(json.dumps(config))
    gpus = stub_environment([Card(), Card(used_bytes=6 * GB, utilization=87, temperature=71, power_watts=310)])
    flags = "--epochs", 10_000, "--device", "cpu", "--metrics-port", run_port
    run = Run(folder, "run", *flags, FAULT_STEP_SECONDS="0.1", CUDA_VISIBLE_DEVICES="0,1", **gpus)
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{own_port}"]

    def query(expression):
        reply = get(f"http://127.0.0.1:{own_port}/api/v1/query?{urlencode({'query': expression})}")
        return [float(each["value"][1]) for each in json.loads(reply)["data"]["result"]] if reply else []

    with run.started() as process, subprocess.Popen(["prometheus", *options], cwd=folder) as server:
        try:
            ready = "count_over_time(kiln_validation_score[1m]) > 2 and on () kiln_gpu_power_watts"
            process.wait_until(lambda: query(ready), "three scrapes", every=0.2)
            yield run, run_port, query
        finally:
            server.kill()


def test_every_query_of_the_dashboard_has_an_answer(scraped):
    panels = json.loads((MONITORING / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    filled = [
        each.replace("$instance", ".+").replace("$__rate_interval", "20s") for each in [*queries, "kiln_run_info"]
    ]
    assert len(filled) > 20
    assert [each for each in filled if not scraped[2](each)] == []


def test_the_figures_are_the_run_s_and_the_gpu_s(scraped):
    run, _, query = scraped
    assert [
        query(f'kiln_gpu_{name}{{gpu="1"}}')
        for name in ("utilization_ratio", "memory_used_bytes", "temperature_celsius", "power_watts")
    ] == [[0.87], [6 * GB], [71], [310]]
    assert query("kiln_train_planned_steps") == [90_000]
    (loss,) = query("kiln_train_loss")
    assert loss in [event["loss"] for event in run.events("step")]
    assert 0 < query("kiln_train_samples_per_second")[0] <= 12 / 0.1


def test_the_names_keep_the_conventions_and_only_loopback_is_served(scraped):
    port = scraped[1]
    text = wait_until(lambda: get(f"http://127.0.0.1:{port}/metrics"), "metrics")
    linted = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert (linted.returncode, linted.stderr) == (0, "")
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    assert [row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}")] == [f"0100007F:{port:04X}"]


def test_a_port_in_use_costs_only_a_warning(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert fit(Toy(), Settings(out=tmp_path, metrics_port=taken.getsockname()[1]), CPU)["status"] == "done"
    assert any("already in use" in event["cause"] for event in read_events(tmp_path, "warning"))


FIRING_AND_QUIET = {
    "KilnGpuIdle": ({"kiln_gpu_utilization_ratio": "0.02x60"}, {"kiln_gpu_utilization_ratio": "0x8 0.9x52"}),
    "KilnNoProgress": (
        {"kiln_train_progress_timestamp_seconds": "0+60x20 1200x40"},
        {"kiln_train_progress_timestamp_seconds": "0+60x60"},
    ),
    **{
        alert: (
            {f"{name}_used_bytes": "1000+50x60", f"{name}_limit_bytes": "10000x60"},
            {f"{name}_used_bytes": "1000x25 8000x35", f"{name}_limit_bytes": "10000x60"},  # one jump is no growth
        )
        for alert, name in (("KilnMemoryGrowing", "kiln_container_memory"), ("KilnGpuMemoryGrowing", "kiln_gpu_memory"))
    },
}


@pytest.mark.parametrize("alert", FIRING_AND_QUIET)
def test_each_alert_fires_on_its_fault_alone(tmp_path, alert):
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": f'count(max_over_time(ALERTS{{alertname="{alert}", alertstate="firing"}}[1h]))',
                    "eval_time": "55m",
                    "exp_samples": [{"labels": "{}", "value": 1}] * fires,
                }
            ],
        }
        for series, fires in zip(FIRING_AND_QUIET[alert], (True, False), strict=True)
    ]
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yml")], "tests": tests}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)


def test_the_shipped_files_are_valid():
    subprocess.run(["promtool", "check", "config", MONITORING / "prometheus.yml"], check=True)
    composed = subprocess.run(["docker-compose", "config"], cwd=MONITORING, capture_output=True, check=True)
    assert set(yaml.safe_load(composed.stdout)["services"]) == {"prometheus", "grafana"}
    services = yaml.safe_load((MONITORING / "compose.yaml").read_text())["services"].values()
    mounted = [each.split(":")[0] for service in services for each in service["volumes"] if each.startswith("./")]
    assert mounted and all((MONITORING / name).is_file() for name in mounted)
