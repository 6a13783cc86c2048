"""The names that a setting goes by. Each works as a flag, a config key, a variable and a keyword of `kiln.fit`."""

from kiln.settings.declaration import DECLARATIONS, names_of
from kiln.settings.value_types import BOOLEAN


def normalized(written: str) -> str:
    """`--Batch-Size` is `batch_size`."""
    return written.strip().lstrip("-").replace("-", "_").lower()


FIELD_OF = {spelling: name for name in DECLARATIONS for spelling in names_of(name)}
NEGATIONS = {f"no_{spelling}": name for spelling, name in FIELD_OF.items() if DECLARATIONS[name].kind is BOOLEAN}
"""`--no-pretrained` is also the key `no_pretrained` and the variable KILN_NO_PRETRAINED."""
KEYS = FIELD_OF | NEGATIONS
