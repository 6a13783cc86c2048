import time

from torchkiln import progress


def test_a_long_task_keeps_telling_a_log_and_a_short_quiet_one_says_nothing(monkeypatch):
    said = []
    monkeypatch.setattr(progress, "note", said.append)
    with progress.task("short", quiet=True):
        pass
    assert not said
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 0.01)
    with progress.task("load", 200, quiet=True) as show:
        show(50)
        for _ in range(3000):
            if any(line.startswith("load: 25%") for line in said):
                break
            time.sleep(0.01)
    assert any(line.startswith("load: 25%") for line in said)
    assert any(line.startswith("load: done") for line in said)
