import time

from torchkiln import progress


def test_a_long_task_logs_its_progress_and_a_short_quiet_one_logs_nothing(monkeypatch):
    lines = []
    monkeypatch.setattr(progress, "note", lines.append)
    with progress.task("short", quiet=True):
        pass
    assert not lines
    monkeypatch.setattr(progress, "_SILENT_SECONDS", 0.01)
    with progress.task("load", 200, quiet=True) as advance:
        advance(20)
        advance(30)
        for _ in range(3000):
            if any(line.startswith("load: 25%") for line in lines):
                break
            time.sleep(0.01)
    assert any(line.startswith("load: 25%") for line in lines)
    assert any(line.startswith("load: done") for line in lines)
