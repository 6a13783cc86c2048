"""--freeze."""

from fnmatch import fnmatchcase
from functools import partial

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from kiln.errors import InputError
from kiln.tasks.models.output_layers import heads_of

_BACKBONE = "backbone"


def freeze(model: nn.Module, names: str) -> None:
    """A name matches whole parts of a parameter's dotted name, and may have wildcards."""
    parameters = dict(model.named_parameters())
    for name in filter(None, map(str.strip, names.split(","))):
        found = [weight for full, weight in parameters.items() if fnmatchcase(f".{full}.", f"*.{name}.*")]
        if not found and name == _BACKBONE:
            in_head = {id(weight) for head in heads_of(model) for weight in head.parameters()}
            found = [weight for weight in parameters.values() if id(weight) not in in_head]
        if not found:
            depth = 1 if len({full.partition(".")[0] for full in parameters}) > 4 else 2
            known = list(dict.fromkeys(".".join(full.split(".")[:-1][:depth]) or full for full in parameters))
            fix = f"use {_BACKBONE}, or names such as {', '.join(known[:12])}."
            raise InputError(f"--freeze {name} matches no parameter of the model.", fix)
        for weight in found:
            weight.requires_grad_(False)
    if not any(weight.requires_grad for weight in parameters.values()):
        raise InputError(f"--freeze {names} leaves nothing to train.", "freeze fewer modules.")
    for norm in model.modules():
        if isinstance(norm, _BatchNorm) and norm.affine and not norm.weight.requires_grad:
            # Its running statistics stay too. timm would swap the class, which changes the state dict.
            vars(norm.eval())["train"] = partial(_stay_in_eval_mode, norm)


def release_norms(model: nn.Module) -> None:
    """So that a model which is pickled whole holds nothing of torchkiln's."""
    for module in model.modules():
        if getattr(module.train, "func", None) is _stay_in_eval_mode:
            del vars(module)["train"]


def _stay_in_eval_mode(norm: nn.Module, mode: bool = True) -> nn.Module:
    return norm
