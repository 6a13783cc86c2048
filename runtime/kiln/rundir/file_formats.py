"""Tells from a checkpoint's format whether it was written to the end. Imports no torch, and unpickles nothing."""

import pickletools
import re
import zipfile
from pathlib import Path

from kiln.run_files import read_json

TRAINER_STATE = "trainer_state.json"
_BEFORE_TRAINER_STATE = re.compile(r"(adapter_|pytorch_)?model([-.].*)?\.(safetensors|bin)|optimizer\.pt")
_WRITTEN_LAST = ("SHA256SUMS", ".metadata")
"""By train's own loop, and by torch.distributed.checkpoint."""


def is_complete_file(path: Path) -> bool | None:
    """None if its format cannot tell."""
    try:
        if path.suffix == ".safetensors":
            return _is_complete_safetensors(path)
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"PK\x03\x04":
            return _is_complete_zip(path)
        return False if not start and path.suffix in (".pt", ".pth", ".ckpt") else None
    except (OSError, ValueError, zipfile.BadZipFile):
        return False


def is_complete_folder(path: Path) -> bool | None:
    """Whether a checkpoint folder has the file that its library writes last. None if the library is unknown."""
    try:
        if (state := path / TRAINER_STATE).exists():
            # A checkpoint that is being overwritten still has its old state.
            earlier = [each for each in path.iterdir() if _BEFORE_TRAINER_STATE.fullmatch(each.name)]
            is_last = all(each.stat().st_mtime_ns <= state.stat().st_mtime_ns for each in earlier)
            return is_last and bool(read_json(state))
    except OSError:
        return False
    if any((path / name).exists() for name in _WRITTEN_LAST):
        return True
    is_of_trainer = (path / "training_args.bin").exists() or any(path.parent.glob(f"checkpoint-*/{TRAINER_STATE}"))
    return False if is_of_trainer and path.name.startswith("checkpoint-") else None


def _is_complete_safetensors(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy"):
            return True
    except SafetensorError:
        return False


def _is_complete_zip(path: Path) -> bool:
    """torch.save closes its archive properly even when an exception interrupts it, so the tensors are counted."""
    with zipfile.ZipFile(path) as archive:
        names = set(archive.namelist())
        if not (pickle := next((name for name in names if name.partition("/")[2] == "data.pkl"), None)):
            return True
        key = None
        for opcode, argument, _ in pickletools.genops(archive.read(pickle)):
            if opcode.name == "MARK":
                key = None
            elif isinstance(argument, str) and argument.isdecimal():
                key = argument
            elif opcode.name == "BINPERSID" and key and f"{pickle.removesuffix('.pkl')}/{key}" not in names:
                return False
    return True
