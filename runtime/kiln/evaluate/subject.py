"""What is to be evaluated, described as a finished run describes itself."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kiln.checkpoints.directory import STATE, CheckpointDir, damage_in
from kiln.data.indexing import PAIRS
from kiln.errors import InputError
from kiln.inference.published import base_of
from kiln.inference.trained_run import OWN, TrainedRun, open_model
from kiln.run_files import ADAPTER, CHAT_TEMPLATE, CHECKPOINTS, IDENTITY, MODEL, SETTINGS, read_json
from kiln.settings.declaration import CHAT, DPO, LANGUAGE_MODELING, SFT
from kiln.system.environment.platform_disks import run_named

_TO_BUILD: tuple[str, ...] = ("model", "pretrained", "lora", "lora_rank", "max_length", "image_size", "augment", "seed")
_TO_BUILD += ("lora_alpha", "lora_targets", "quantize", "chat_template", "dpo_beta")


@dataclass(frozen=True)
class Subject:
    name: str
    run: TrainedRun
    checkpoint: Path | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that build its model."""
    adapter: Path | None = None
    """A LoRA adapter to load into that model."""


def find_subject(name: str) -> Subject:
    folder = run_named(Path(name))
    if (folder / STATE).exists() and folder.absolute().parent.name == CHECKPOINTS:
        return _of_checkpoint(name, folder)
    if not (folder / MODEL).exists() and (names := CheckpointDir(folder / CHECKPOINTS).names()):
        fix = f"let it finish, or evaluate a checkpoint: kiln eval {folder / CHECKPOINTS / names[0]} …"
        raise InputError(f"the run in {folder} has not finished.", fix)
    run = open_model(name)
    folder, sizes = run.folder, {key: run.description.get(key) for key in ("max_length", "image_size")}
    if run.published_as:
        own: dict[str, Any] = {"model": str(folder) if run.takes_images and run.knows_its_data else name}
        if run.adapter:
            own = {"model": base_of(run.adapter)}
            own |= {"chat_template": str(folder / CHAT_TEMPLATE)} if (folder / CHAT_TEMPLATE).exists() else {}
        if run.task == DPO:  # its reference model is not known
            run = replace(run, description=run.description | {"task": SFT})
        return Subject(name, run, settings=own | sizes)
    if not run.is_merged or run.task == DPO:  # whose reference is the base model
        adapter = folder / ADAPTER
        base = read_json(adapter / "adapter_config.json").get("base_model_name_or_path")
        own = {"model": base, "chat_template": str(folder / CHAT_TEMPLATE) if run.task in CHAT else None}
        return Subject(name, run, settings=_to_build(run.settings()) | own, adapter=adapter)
    return Subject(name, run, settings={"model": str(folder.absolute()), **sizes})


def _of_checkpoint(name: str, checkpoint: Path) -> Subject:
    if damage := damage_in(checkpoint):
        raise InputError(f"the checkpoint {checkpoint} is damaged: {damage}.", "copy it again, or choose another.")
    folder = checkpoint.absolute().parents[1]
    settings, facts = read_json(folder / SETTINGS), read_json(folder / IDENTITY).get("facts")
    if not settings or not facts:
        raise InputError(f"{folder} lacks its {SETTINGS} or {IDENTITY}.", "keep the checkpoint in its run folder.")
    objective = facts["--objective"]
    task = (
        objective
        if objective in LANGUAGE_MODELING
        else f"{'text' if settings.get('max_length') else 'image'}-{objective}"
    )
    described = {key: value for key, value in facts.items() if key in ("classes", "label_mean", "label_std")}
    described |= {key: settings.get(key) for key in ("text_column", "image_column", "label_column")}
    described |= {"pair_column": settings.get("pair_column")} if PAIRS in facts else {}
    described |= {"bit_depth": facts["the bit depth"]} if "the bit depth" in facts else {}
    described |= {"task": task if settings.get("model") else OWN}
    if described["task"] != OWN and "classes" not in facts:
        raise InputError(f"{folder} is a run on the built-in digits.", "evaluate the finished run instead.")
    return Subject(name, TrainedRun(folder, described), checkpoint, _to_build(settings))


def _to_build(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in _TO_BUILD if key in settings}
