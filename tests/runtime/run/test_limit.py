import io
import time

import pytest

from kiln.observe.terminal import Terminal
from kiln.run.fit import fit
from kiln.settings import Settings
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
    (line,) = [line for line in output.getvalue().splitlines() if "was the limit" in line]
    assert line.startswith(slow)
    assert said in line
