"""Finds, downloads and adapts pretrained models. This module resolves an image model's name or folder."""

import difflib
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kiln.errors import InputError
from kiln.settings.declaration import SMALL_MODEL
from kiln.tasks.models import earlier_run, from_timm, from_torchvision, local, small
from kiln.tasks.models.architecture import Architecture, usual_lr


def find_architecture(name: str, *, pretrained: bool) -> Architecture:
    folder = local.folder_named(name)
    if (
        folder
        and not (local.has_note(folder) or is_image_model(name))
        and (described := earlier_run.description_of(folder))
    ):
        return _of_run(folder, described, pretrained=pretrained)
    # Any other folder that happens to be called resnet18 does not hide that model.
    if folder and (local.has_note(folder) or not is_image_model(name)):
        return find_published(local.noted_model(folder), pretrained=pretrained, folder=folder)
    parent, slash, _ = name.partition("/")
    if local.looks_like_path(name) or (slash and local.folder_named(parent) and not is_image_model(name)):
        raise local.missing(name)
    return find_published(name, pretrained=pretrained)


def _of_run(folder: Path, described: dict[str, Any], *, pretrained: bool) -> Architecture:
    found = find_published(described["model"], pretrained=False)
    lr = found.lr if found.name == SMALL_MODEL else usual_lr(found.name, pretrained=pretrained)
    return replace(found, image_size=described["image_size"], lr=lr, run=folder if pretrained else None)


def find_published(name: str, *, pretrained: bool, folder: Path | None = None) -> Architecture:
    """With a folder, the weights come from there."""
    if name == SMALL_MODEL:
        return small.ARCHITECTURE
    if name.startswith(from_torchvision.PREFIX):
        found = from_torchvision.find(name, pretrained=pretrained, folder=folder)
    elif find_spec("timm"):
        found = from_timm.find(name, pretrained=pretrained, folder=folder)
    else:
        fix = f"pip install timm, or use --model {from_torchvision.PREFIX}NAME."
        raise InputError(f"the model {name!r} needs timm, which is not installed.", fix)
    if found is None:
        raise _unknown(name)
    return found


def is_image_model(name: str) -> bool:
    """Whether the name is meant for an image model, even if it is misspelled after the prefix or the dot."""
    if name == SMALL_MODEL or name.startswith((from_timm.PREFIX, from_torchvision.PREFIX)):
        return True
    return "/" not in name and find_spec("timm") is not None and from_timm.has_family(name)


def _unknown(name: str) -> InputError:
    known = [SMALL_MODEL, *from_torchvision.names(), *(from_timm.names() if find_spec("timm") else [])]
    wanted = name.lower().removeprefix(from_timm.PREFIX)
    elsewhere = [other for other in known if other == from_torchvision.PREFIX + wanted]
    longer = sorted((other for other in known if other.startswith(wanted)), key=len)[:2]
    near = list(dict.fromkeys(elsewhere + longer + difflib.get_close_matches(wanted, known, n=4)))
    fix = f"did you mean {', '.join(near)}?" if near else "use a timm model, such as resnet18, or torchvision/NAME."
    return InputError(f"there is no model {local.shown(name)}.", fix)
