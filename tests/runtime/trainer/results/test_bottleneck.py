import io
import time
from contextlib import closing

import pytest

from kiln.observe.events import Stepped
from kiln.observe.monitor import Monitor
from kiln.observe.terminal import Terminal, limit_line
from kiln.plan import Measurements, make_plan
from kiln.settings import Settings
from kiln.system.machine import probe
from kiln.system.usage import GpuMonitor
from kiln.trainer.fit import fit
from kiln.trainer.results import bottleneck_of
from tests.faults.runs import wait_until
from tests.runtime.nvml_stub import Card, stub_environment
from tests.runtime.toy import Points, Toy
from tests.runtime.training import CPU


class SlowPoints(Points):
    def load(self, index, rng):
        time.sleep(0.03)
        return super().load(index, rng)


class SlowModel(Toy):
    def forward(self, model, batch):
        time.sleep(0.3)
        return super().forward(model, batch)


@pytest.mark.parametrize(("slow", "said"), [("data", "raise --workers"), ("compute", "a GPU")])
def test_a_run_says_what_limited_it(tmp_path, slow, said):
    task, output = SlowModel() if slow == "compute" else Toy(), io.StringIO()
    if slow == "data":
        task.train_set = SlowPoints(20)
    fit(task, Settings(out=tmp_path), CPU, sinks=[Terminal(output, output)])
    (line,) = [line for line in output.getvalue().splitlines() if "bottleneck: " in line]
    assert line.startswith(f"bottleneck: {slow}")
    assert said in line


@pytest.mark.parametrize(
    ("percent", "waiting", "line"),
    [
        (30, 0.0, "bottleneck: host (the GPU waited for Python, and was busy 30%): leave --cuda-graphs at auto"),
        (30, 0.5, "bottleneck: data (the loop waited for data 50% of the time, and the GPU was busy 30%)"),
        (97, 0.5, "bottleneck: compute ("),
        (97, 0.0, "bottleneck: compute (the loop waited for data 0% of the time, and the GPU was busy 97%)"),
        (-1, 0.0, "bottleneck: compute or host (the loop waited for data 0% of the time)"),
    ],
)
def test_an_idle_gpu_with_data_in_time_has_waited_for_the_host(monkeypatch, percent, waiting, line):
    """The driver's library is a stub."""
    for name, value in stub_environment([Card(utilization=percent)]).items():
        monkeypatch.setenv(name, value)
    machine = probe()
    with closing(GpuMonitor(machine.gpus)) as gpu_monitor:
        wait_until(gpu_monitor.latest, "a reading")
        others = {"gpu_memory": lambda: None, "data_advice": str, "on_memory_pressure": lambda: None}
        monitor = Monitor(lambda event: None, gpu_monitor, gpu_uuid=machine.gpus[0].uuid, **others)
        for step in range(1, 9):
            assert step > 5 or monitor.gpu_utilization() is None
            monitor.handle(Stepped(step=step, epoch=1, loss=1, lr=1, samples=1, data_wait_seconds=0, time=step))
    plan = make_plan(machine, Settings(cuda_graphs=False), Measurements())
    assert limit_line(bottleneck_of(plan, waiting, monitor.gpu_utilization())).startswith(line)
