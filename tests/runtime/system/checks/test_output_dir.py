import errno
import os
from pathlib import Path

import pytest

from kiln.system import checks
from kiln.system.checks import check_output


def test_a_new_folder_passes_and_nothing_is_left(tmp_path):
    assert check_output(tmp_path / "runs" / "first").level == "ok"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["file", "file/run", "dangling", "/proc/run"])
def test_what_cannot_be_a_folder_fails(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to(tmp_path / "absent")
    finding = check_output(tmp_path / name)
    assert (finding.level, str(tmp_path / name) in finding.cause, "--out" in finding.fix) == ("error", True, True)


def test_a_full_disk_is_found_by_writing(tmp_path, monkeypatch):
    """/dev/full stands in for the disk: it opens, and refuses every write."""
    monkeypatch.setattr(checks.tempfile, "TemporaryFile", lambda **_: Path("/dev/full").open("wb", 0))  # noqa: SIM115
    finding = check_output(tmp_path)
    assert os.strerror(errno.ENOSPC) in finding.cause
    assert "free some space" in finding.fix
