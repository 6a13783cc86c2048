import pytest

from kiln.errors import InputError
from kiln.settings import Settings
from kiln.tasks.builtin import load_task, open_task
from kiln.trainer.fit import fit
from tests.runtime.training import CPU, RUNTIME

EXAMPLE = RUNTIME.parent / "examples/task.py"


def test_the_example_learns_and_only_a_change_of_its_code_is_another_run(tmp_path):
    path = tmp_path / "mine.py"
    asked = Settings(task=path, out=tmp_path / "run")
    path.write_text(EXAMPLE.read_text())
    summary = fit(*open_task(asked), CPU)
    assert summary["val_accuracy"] > 0.9
    path.write_text(f"# a comment\n{EXAMPLE.read_text()}")
    assert fit(*open_task(asked), CPU) == summary
    path.write_text(EXAMPLE.read_text().replace("Dropout(0.1)", "Dropout(0.5)"))
    with pytest.raises(InputError, match="the task's code has changed"):
        fit(*open_task(asked), CPU)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("", "no subclass of kiln.Task"),
        ("class A(Task): pass\nclass B(Task): pass", "several tasks: A, B"),
        ("class A(Task):\n  def build_model(self): pass", "lacks loss"),
        ("class A(Task):\n  build_model = loss = __init__ = lambda self, size: None", r"task = A\(…\)"),
    ],
)
def test_a_file_without_one_usable_task_is_refused(tmp_path, code, message):
    (tmp_path / "mine.py").write_text(f"from kiln import Task\n{code}")
    with pytest.raises(InputError, match=message):
        load_task(tmp_path / "mine.py")
