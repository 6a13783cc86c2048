"""Points HOME, TMPDIR and each library's cache at a writable folder, only where the current one is unusable."""

import contextlib
import getpass
import os
import pwd
from collections.abc import Mapping
from pathlib import Path

from kiln.system.environment import scratch

# Variable → where its library looks when it is unset: below another variable's folder. Parents come first.
DEFAULTS = {
    "XDG_CACHE_HOME": ("HOME", ".cache"),
    "XDG_CONFIG_HOME": ("HOME", ".config"),
    "XDG_DATA_HOME": ("HOME", ".local/share"),
    "HF_HOME": ("XDG_CACHE_HOME", "huggingface"),
    "HF_HUB_CACHE": ("HF_HOME", "hub"),
    "HF_MODULES_CACHE": ("HF_HOME", "modules"),
    "HF_DATASETS_CACHE": ("HF_HOME", "datasets"),
    "HF_XET_CACHE": ("HF_HOME", "xet"),
    "TORCH_HOME": ("XDG_CACHE_HOME", "torch"),
    "TORCHINDUCTOR_CACHE_DIR": ("TMPDIR", "torchinductor_{user}"),
    "TRITON_CACHE_DIR": ("HOME", ".triton/cache"),
    "MPLCONFIGDIR": ("XDG_CONFIG_HOME", "matplotlib"),
    "IPYTHONDIR": ("HOME", ".ipython"),
    "JUPYTER_CONFIG_DIR": ("HOME", ".jupyter"),
    "JUPYTER_DATA_DIR": ("XDG_DATA_HOME", "jupyter"),
    "JUPYTER_RUNTIME_DIR": ("JUPYTER_DATA_DIR", "runtime"),
}
USEFUL_READ_ONLY = {"HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "JUPYTER_CONFIG_DIR"}
HOLDS_CODE = {"TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"}


def place_folders() -> None:
    original = dict(os.environ)
    if not _make(_location("TMPDIR", original)):
        _move("TMPDIR", scratch.for_temporary_files())
    if not _make(_location("HOME", original)):
        _move("HOME", scratch.for_caches())
    for variable in DEFAULTS:
        before, now = _location(variable, original), _location(variable, os.environ)
        if before != now and os.path.lexists(before) and _is_usable(variable, before):
            # A cache mounted below the old home stays in use.
            os.environ[variable] = str(before)
        elif not _is_usable(variable, now):
            parent = scratch.for_code() if variable in HOLDS_CODE else None
            if parent or not scratch.can_write(now):
                _move(variable, parent or scratch.for_caches())


def _location(variable: str, environ: Mapping[str, str]) -> Path:
    if value := environ.get(variable):
        # Dockerfiles and job forms pass "~" on unexpanded, and the libraries expand it.
        below_home = value.startswith("~/") and variable != "HOME"
        return _location("HOME", environ) / value[2:] if below_home else Path(value)
    if variable == "TMPDIR":
        return scratch.TEMPORARY[0]
    if variable == "HOME":
        return _passwd_home()
    parent, name = DEFAULTS[variable]
    return _location(parent, environ) / name.format(user=getpass.getuser())


def _passwd_home() -> Path:
    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        return Path(os.devnull)  # no home at all


def _is_usable(variable: str, folder: Path) -> bool:
    if variable in HOLDS_CODE:
        return scratch.can_run_code(folder)
    return scratch.can_write(folder) or (variable in USEFUL_READ_ONLY and _has_content(folder))


def _has_content(folder: Path) -> bool:
    try:
        return any(folder.iterdir())
    except OSError:
        return False


def _make(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.path.lexists(folder) and scratch.can_write(folder)


def _move(variable: str, parent: Path | None) -> None:
    """With nowhere to write the variable stays as it is: a shell must still start."""
    if parent and _make(folder := parent / variable.lower()):
        os.environ[variable] = str(folder)
