"""One timm model, from random weights to a result that timm alone loads."""

import json
import re
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
from PIL import Image

from benchmarks.architectures.training import require_same, trained
from kiln.settings import Settings

_SMALL_FIRST = (
    "test",
    "zepto|atto|femto|pico|nano|xxs|micro|mini",
    "tiny|xs|_ti?(_|$)|[bm]0|_0[0-9]",
    "small|_s(_|$)",
    "base",
)
_SMALLER_SIZE = 336
"""For time and memory. Patches of 14, 16 and 48 pixels divide it."""


def smallest_of_each_family() -> dict[str, str]:
    """Going by the name, since building them all would take longer than training these."""

    def size(name: str) -> tuple[int, list[int]]:
        rank = next((rank for rank, words in enumerate(_SMALL_FIRST) if re.search(words, name)), len(_SMALL_FIRST))
        return rank, list(map(int, re.findall(r"\d+", name)))

    families = {family: timm.list_models(module=family) for family in timm.list_modules()}
    return {family: min(names, key=size) for family, names in families.items() if names}


def try_image_model(name: str, folder: Path) -> None:
    rng = np.random.default_rng(0)
    for label in "xy":
        (folder / "images" / label).mkdir(parents=True)
        Image.fromarray(rng.integers(0, 256, (80, 100, 3), np.uint8)).save(folder / f"images/{label}/0.png")
    published = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    size = _SMALLER_SIZE if published.input_size[-1] > _SMALLER_SIZE else None
    data = {"data": folder / "images", "val": folder / "images"}
    settings = Settings(**data, model=name, pretrained=False, lr=1e-4, image_size=size)
    task, model = trained(settings, folder)
    described = json.loads((folder / "run/model.json").read_text())
    resized = {"img_size": size} if size and published.fixed_input_size else {}
    loaded = timm.create_model(described["model"], num_classes=len(described["classes"]), **resized)
    loaded.load_state_dict(safetensors.torch.load_file(folder / "run/model.safetensors"))
    pixels = torch.randn(1, 3, described["image_size"], described["image_size"])
    with torch.no_grad():
        require_same("the saved model", loaded.eval()(pixels), task.forward(model.eval(), {"pixels": pixels}))
