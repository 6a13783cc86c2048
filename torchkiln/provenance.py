"""What `torchkiln run` tells a run about its image and its code, and how it gets that image back."""

import json
import re
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchkiln import progress
from torchkiln.clients import daemon
from torchkiln.clients.store import Store
from torchkiln.customize.repository import checkout_of
from torchkiln.errors import BuilderError, InputError
from torchkiln.files import sha256_bytes, write_text
from torchkiln.image.builder import Builder
from torchkiln.image.layer_stack import LayerStack
from torchkiln.image.oci import digest_of
from torchkiln.image.records import read_pushed
from torchkiln.launch import IMAGE_VARIABLE
from torchkiln.matrix.project import MATRIX_FILE, Project, host_platform

GIT_STATE = "/run/torchkiln/git-state"
"""The commit, and from the next line on the uncommitted diff: the image has no git."""
_ID_VARIABLE, _TAG_VARIABLE = "TORCHKILN_IMAGE_ID", "TORCHKILN_IMAGE_TAG"
_EVENTS, _PATCH = "events.jsonl", "uncommitted.diff"


def describe_image(image: str, tag: str, project: Project) -> dict[str, str]:
    image_id = _image_id(image)
    pushed = [each.by_digest for each in read_pushed(project) if each.image_id == image_id]
    return {IMAGE_VARIABLE: pushed[-1] if pushed else image, _TAG_VARIABLE: tag, _ID_VARIABLE: image_id}


def _image_id(image: str) -> str:
    """The configuration's digest, which the containerd store does not show."""
    return digest_of(LayerStack.starting_at(image, host_platform()).configuration())


def git_state(folder: Path) -> bytes | None:
    try:
        commands = (
            ["rev-parse", "HEAD"],
            ["diff", "HEAD", "--no-ext-diff", "--no-textconv", "--no-color", "--src-prefix=a/", "--dst-prefix=b/"],
        )
        return b"".join(
            subprocess.check_output(["git", *words], cwd=folder, stderr=subprocess.DEVNULL) for words in commands
        )
    except (OSError, subprocess.CalledProcessError):
        return None


def write_git_state(folder: Path, store: Store) -> Path | None:
    """It outlives this process, which becomes Docker's client. `prune` removes it."""
    if not (state := git_state(folder)):
        return None
    file = Path(tempfile.mkdtemp(dir=store.folder("scratch")), "git-state")
    file.write_bytes(state)
    return file


def image_like(run: Path, builder: Builder) -> tuple[str, str]:
    """The image of the run's last start, and its tag: from the engine, a registry, or the run's commit."""
    run = run if run.exists() else Path("runs", run)
    start = _last_start(run)
    image, git = start["image"], start.get("git") or {}
    if on_top := start.get("packages"):
        progress.warn(
            f"the run also had these, installed on top: pip install {' '.join(f'{k}=={v}' for k, v in on_top.items())}"
        )
    patch, diff = None, git.get("diff") or ""
    if diff and git.get("diff_is_whole"):
        write_text(patch := builder.store.folder("scratch") / f"{sha256_bytes(diff.encode())[:12]}-{_PATCH}", diff)
    if git and git_state(Path.cwd()) != f"{git['commit']}\n{diff}".encode():
        restore = f"git checkout {git['commit']}" + (f" && git apply {patch}" if patch else "")
        rest = "; `kiln report` shows its uncommitted changes" if diff and not patch else ""
        progress.warn(f"the code here is not the run's. To get that: {restore}{rest}")
    for name in filter(None, (image.get("id"), image.get("reference"), image["tag"])):
        if daemon.inspect(name) and ("@" in name or _image_id(name) == image.get("id")):
            return name, image["tag"]
    if "@" in (reference := image.get("reference") or ""):
        try:
            daemon.inspect_or_pull(reference)
            return reference, image["tag"]
        except BuilderError as error:
            progress.warn(error.cause)
    return _rebuilt(run, start, patch, builder), image["tag"]


def _last_start(run: Path) -> dict[str, Any]:
    if not (run / _EVENTS).is_file():
        raise InputError(f"{run} is not a run folder.", "give --like the folder that train wrote, such as runs/NAME.")
    found = None
    with (run / _EVENTS).open("rb") as lines:
        for line in (line for line in lines if b'"environment"' in line):
            with suppress(ValueError, LookupError, TypeError):
                environment = json.loads(line)["environment"]
                words = [environment["image"][key] for key in ("tag", "cell", "flavor", "lock_digest")]
                found = environment if all(re.fullmatch(r"\w[\w.:-]*", word) for word in words) else found
    if not found:
        cause = f"{run} names no image: it was made outside one, or by an earlier version of torchkiln."
        raise InputError(cause, "name the cell yourself; `kiln report` shows what the run has recorded.")
    return dict(found)


def _rebuilt(run: Path, start: dict[str, Any], patch: Path | None, builder: Builder) -> str:
    image, commit = start["image"], (start.get("git") or {}).get("commit")
    with builder.store.scratch() as scratch:
        project = builder.project
        if commit and Path.cwd().is_relative_to(project.root):
            root = checkout_of(project.root, commit, scratch, patch)
            project = Project.load(root) if (root / MATRIX_FILE).is_file() else project
        builder = replace(builder, project=project, locked=True)
        recipe = builder.recipe(project.matrix.cell(image["cell"]), image["flavor"])
        if recipe.manifest["lock_digest"] != image["lock_digest"]:
            raise InputError(
                f"the image of {run} is neither here nor in a registry, and the locks of its commit are not its own.",
                "commit the locks before a run, or push its image. If it had --requirements, give those instead.",
            )
        recipe = replace(recipe, tag_suffix=f"-like-{recipe.final_step.digest[:8]}")
        builder.build(recipe)
    if image.get("id") not in (None, _image_id(recipe.tag)):
        progress.warn(
            "the image has the run's packages, but another ID: torchkiln's runtime or the code in it differs."
        )
    return recipe.tag
