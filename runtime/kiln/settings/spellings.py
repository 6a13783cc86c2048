"""The names that a setting goes by. Each works as a flag, a config key, a variable and a keyword of `kiln.fit`."""

from kiln.settings.declaration import DECLARATIONS, flag_of
from kiln.settings.value_types import BOOLEAN

_USUAL = {"clip": "max_grad_norm", "keep": "keep_weights", "shard": "fsdp", "processes": "nproc_per_node"}
"""Shown in place of the field's name, which run folders store."""
_ALSO = {"lr": "learning_rate", "out": "output_dir", "workers": "num_workers"}
"""Shown beside the field's name."""


def usual_name(name: str) -> str:
    return _USUAL.get(name, name)


def usual_flag(name: str) -> str:
    return flag_of(usual_name(name))


def listed_names(name: str) -> list[str]:
    """Those that help and docs show."""
    return [usual_name(name), *([_ALSO[name]] if name in _ALSO else [])]


def all_names(name: str) -> list[str]:
    return list(dict.fromkeys([*listed_names(name), name]))


def normalized(written: str) -> str:
    """`--Batch-Size` is `batch_size`."""
    return written.strip().lstrip("-").replace("-", "_").lower()


FIELD_OF = {spelling: name for name in DECLARATIONS for spelling in all_names(name)}
NEGATIONS = {f"no_{spelling}": name for spelling, name in FIELD_OF.items() if DECLARATIONS[name].kind is BOOLEAN}
"""`--no-pretrained` is also the key `no_pretrained` and the variable KILN_NO_PRETRAINED."""
KEYS = FIELD_OF | NEGATIONS
