"""`/etc/torchkiln/image.json`: the image's manifest, through which the builder informs the runtime."""

from typing import Any

from torchkiln.lock.image_locks import ImageLocks
from torchkiln.matrix.model import Cell, Matrix
from torchkiln.render.dockerfiles import image_mirrors

PATH = "/etc/torchkiln/image.json"


def manifest(matrix: Matrix, locks: ImageLocks, *, off_lock: bool) -> dict[str, Any]:
    def describe(cell: Cell) -> dict[str, Any]:
        return {
            "image": matrix.tag(cell, locks.flavor),
            "torch": cell.torch,
            "cuda": cell.cuda,
            "architectures": cell.architectures_on(locks.platform),
            "min_driver": cell.min_driver,
        }

    cells = [cell for cell in matrix.newest_first() if locks.platform in cell.platforms]
    return {
        "format": 1,
        "cell": locks.cell.name,
        "flavor": locks.flavor,
        "platform": locks.platform,
        "python": locks.cell.python,
        **describe(locks.cell),
        "lock_digest": locks.digest,
        "off_lock": off_lock,
        "cells": [{"name": cell.name, **describe(cell)} for cell in cells],
        "mirrors": {name: profile.model_dump() for name, profile in image_mirrors(matrix).items()},
    }
