"""Finds a picture model by its name."""

import difflib
from importlib.util import find_spec

from kiln.errors import InputError
from kiln.settings.declaration import SMALL_MODEL
from kiln.tasks.models import from_timm, from_torchvision, small
from kiln.tasks.models.architecture import Architecture


def find_architecture(name: str, *, pretrained: bool) -> Architecture:
    if name == SMALL_MODEL:
        return small.ARCHITECTURE
    if name.startswith(from_torchvision.PREFIX):
        found = from_torchvision.find(name, pretrained=pretrained)
    elif find_spec("timm"):
        found = from_timm.find(name, pretrained=pretrained)
    else:
        fix = f"pip install timm, or use --model {from_torchvision.PREFIX}NAME."
        raise InputError(f"the model {name!r} needs timm, which is not installed.", fix)
    if found is None:
        raise _unknown(name)
    return found


def _unknown(name: str) -> InputError:
    known = [SMALL_MODEL, *from_torchvision.names(), *(from_timm.names() if find_spec("timm") else [])]
    wanted = name.lower().removeprefix(from_timm.PREFIX)
    elsewhere = [other for other in known if other == from_torchvision.PREFIX + wanted]
    longer = sorted((other for other in known if other.startswith(wanted)), key=len)[:2]
    near = list(dict.fromkeys(elsewhere + longer + difflib.get_close_matches(wanted, known, n=4)))
    fix = f"did you mean {', '.join(near)}?" if near else "name a timm model, such as resnet18, or torchvision/NAME."
    return InputError(f"there is no model {name!r}.", fix)
