"""Tells from a checkpoint's format whether it was written to the end. Imports no torch, and unpickles nothing."""

import os
import pickletools
import re
import zipfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from kiln.run_files import read_json

TRAINER_STATE, POINTER = "trainer_state.json", "latest"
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
            if start[:1] == b"\x80" and path.suffix in (".pkl", ".pickle"):
                file.seek(-1, os.SEEK_END)
                return None if file.read(1) == b"." else False
        if start == b"PK\x03\x04":
            return _is_complete_zip(path)
        return False if not start and path.suffix in (".pt", ".pth", ".ckpt") else None
    except PermissionError:  # its upload fails, and says so
        return None
    except (OSError, ValueError, zipfile.BadZipFile):
        return False


class CheckpointSeries:
    """The checkpoint folders that lie side by side in `parent`."""

    def __init__(self, parent: Path) -> None:
        self._parent = parent

    def is_complete(self, name: str) -> bool | None:
        """Whether the checkpoint has the file that its library writes last. None if that cannot tell."""
        path = self._parent / name
        try:
            if (state := path / TRAINER_STATE).exists():
                if not read_json(state):
                    return False
                # Newer weights may be a callback's, or the start of a save over this one.
                earlier = [each for each in path.iterdir() if _BEFORE_TRAINER_STATE.fullmatch(each.name)]
                return all(each.stat().st_mtime_ns <= state.stat().st_mtime_ns for each in earlier) or None
        except OSError:
            return False
        if any((path / each).exists() for each in _WRITTEN_LAST) or name in self.pointers.values():
            return True
        is_of_trainer = name.startswith("checkpoint-") and (
            (path / "training_args.bin").exists() or self._is_of_trainer
        )
        return False if is_of_trainer else None

    @cached_property
    def pointers(self) -> dict[str, str]:
        """DeepSpeed's `latest` holds a folder's name, and Megatron's its number. Each is written after the folder."""
        folders = [each.name for each in self._parent.glob("*") if each.is_dir()]
        named = {str(int(found[0])): name for name in folders if (found := re.search(r"\d+$", name))}
        named |= {name: name for name in folders}
        pointers = {}
        for pointer in self._parent.glob(f"{POINTER}*"):
            with suppress(OSError, KeyError), pointer.open(errors="replace") as file:
                text = file.read(255).strip()
                pointers[pointer.name] = named[str(int(text)) if text.isdecimal() else text]
        return pointers

    @cached_property
    def _is_of_trainer(self) -> bool:
        return any(self._parent.glob(f"checkpoint-*/{TRAINER_STATE}"))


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
