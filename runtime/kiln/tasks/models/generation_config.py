"""A generation config that Transformers will save. It loads inconsistent ones, and refuses to write them."""

from typing import Any


def savable(config: Any) -> Any:
    """An inconsistent one, such as a temperature with no sampling, keeps only its special tokens."""
    try:
        config.validate(strict=True)
    except ValueError:
        return type(config)(bos_token_id=config.bos_token_id, eos_token_id=config.eos_token_id)
    return config
