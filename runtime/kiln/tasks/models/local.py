"""Models in a local folder."""

import json
import os
from pathlib import Path

from kiln.errors import InputError

NOTE = "kiln-model.json"
"""Says which published model a folder's weights belong to."""
_FILL = "`kiln fetch MODEL --to DIR`"


def folder_named(name: str) -> Path | None:
    path = os.path.expanduser(name)  # noqa: PTH111  (Path's raises for an unknown user)
    return Path(path) if os.path.isdir(path) else None  # noqa: PTH112  (Path's raises for an unreadable parent)


def looks_like_path(name: str) -> bool:
    """A published name has at most one slash, in its middle."""
    return "://" not in name and (name.startswith(("/", ".", "~")) or name.endswith("/") or name.count("/") > 1)


def shown(name: str) -> str:
    """The name for messages. A URL is hidden, since it may hold a password."""
    return "at that address" if "://" in name else repr(name)


def missing(name: str) -> InputError:
    if os.path.lexists(name):
        return InputError(
            f"the model {name} is not a folder.", f"pass the folder that holds its files; {_FILL} makes one."
        )
    return InputError(f"there is no model folder {name}.", "check the path; in a container, mount the folder.")


def note_for(model: str, **more: str | None) -> bytes:
    return (json.dumps({"format": 1, "model": model, **more}, indent=2) + "\n").encode()


def has_note(folder: Path) -> bool:
    return os.path.lexists(folder / NOTE)


def noted_model(folder: Path) -> str:
    try:
        return str(json.loads((folder / NOTE).read_bytes())["model"])
    except (OSError, ValueError, KeyError, TypeError):
        cause = f"{folder} is not the folder of an image model: it has no {NOTE} that can be read."
        raise InputError(cause, f"make one with {_FILL}, from a timm name or torchvision/NAME.") from None


def weights_in(folder: Path, place: str) -> Path:
    if not os.access(folder / place, os.R_OK):
        raise InputError(f"the model folder {folder} lacks {place}.", f"copy all of it again, or repeat {_FILL}.")
    return folder / place
