"""Trying one mirror after another."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torchkiln import progress
from torchkiln.clients.process import ClientFailure

Place = TypeVar("Place")
Answer = TypeVar("Answer")


def first_answer(places: Sequence[Place], ask: Callable[[Place], Answer]) -> Answer:
    """Raises the last mirror's failure when none answers."""
    for place in places[:-1]:
        try:
            return ask(place)
        except ClientFailure as failure:
            progress.warn(f"{place or 'the default URL'} failed; trying the next mirror: {failure.tail(1)}")
    return ask(places[-1])
