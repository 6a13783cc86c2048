"""`torchkiln run --host`: from a bare machine to the result at home."""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

from torchkiln import progress
from torchkiln.errors import ChildFailedError, DiskFullError, InputError
from torchkiln.files import sha256_json
from torchkiln.image.builder import Builder
from torchkiln.image.recipe import Recipe
from torchkiln.install import Environment
from torchkiln.launch import IMAGE_VARIABLE, WORKSPACE, docker_options
from torchkiln.matrix.gpus import pick_cell
from torchkiln.matrix.mirrors import BUILT_IN_MIRRORS, Mirror
from torchkiln.provenance import git_state
from torchkiln.remote.environment import HUB, RemoteInstall, hub_relay, public_mirrors
from torchkiln.remote.job import OWN_VARIABLES, Job
from torchkiln.remote.selection import Selection, without_credentials
from torchkiln.remote.ssh import Host

DETACHED = 130
_SPARE_BYTES = 500_000_000
_HUB_TOKEN = re.compile(r"(HF|HUGGING_?FACE)_\w*TOKEN\w*")
_FIND_HUB = """
import queue, sys, threading, urllib.error, urllib.request
answers = queue.Queue()
def ask(hub):
    try:
        urllib.request.urlopen(hub, timeout=5)
    except urllib.error.HTTPError as error:
        answers.put(hub if error.code < 500 else "")
    except OSError:
        answers.put("")
    else:
        answers.put(hub)
for hub in sys.argv[1:]:
    threading.Thread(target=ask, args=(hub,), daemon=True).start()
print(next(filter(None, (answers.get() for _ in sys.argv[1:])), ""))
"""


@dataclass(frozen=True)
class RemoteRun:
    builder: Builder
    host: Host
    command: Sequence[str]
    variables: Mapping[str, str]
    cell: str | None
    flavor: str
    requirements: Path | None
    models: Sequence[str]
    image_for: Callable[[Recipe], str] | None
    """With --registry: the pushed image of a recipe."""
    env_files: Sequence[Path]

    def run(self) -> int:
        """Returns the run's exit status."""
        _require_usable(self.command, self.variables)
        keys = [Path(path).expanduser() for flag, path in pairwise(self.host.options) if flag == "-i"]
        selection = Selection(Path.cwd(), self.command, self.variables, [*self.env_files, *keys])
        job = Job.open(self.host, Path.cwd(), self.builder.store)
        key = job.key_of([list(self.command), self.variables, self.cell, self.flavor, str(self.requirements)])
        with job.workspace.held():
            job.refresh()
            if job.state in ("running", "ended"):
                self._require_same(job, key, selection)
            else:
                self._start(job, key, selection)
        status = attach(job)
        if self._powers_off and job.state == "none" and not job.has_waited:
            progress.warn(f"{self.host.name} is still on.")
        return status

    @property
    def _powers_off(self) -> bool:
        words = (*self.command, *self.variables)
        return any(word.startswith(("--shutdown-when", "KILN_SHUTDOWN_WHEN")) for word in words)

    def _require_same(self, job: Job, key: str, selection: Selection) -> None:
        if job.command_key != key and job.state == "running":
            raise InputError(
                f"another command of this folder, or this one with other variables, is running on {self.host.name}.",
                "follow it with `torchkiln runs logs --host …`, or stop it with `torchkiln runs stop --host …`.",
            )
        if job.command_key != key:
            fix = "bring it home first, with `torchkiln runs pull --host …`."
            raise InputError(f"an earlier command's result is still on {self.host.name}.", fix)
        progress.note(f"attaching to the run on {self.host.name}")
        if edited := job.workspace.edited(selection.files):
            names = progress.first_few(edited, 1)
            progress.warn(f"this run began before your changes to {names}. The next one will have them.")

    def _start(self, job: Job, key: str, selection: Selection) -> None:
        recipe, machine = self._recipe(job), job.machine
        files, command, variables = selection.files, selection.command, dict(selection.variables)
        changed, install = job.workspace.changed(files, has_newer_results=job.state == "lost"), None
        if image := self._image(job, recipe):
            enter = self._in_docker(job, image, variables)
        else:
            environment = Environment(recipe)
            install = RemoteInstall(self.builder, environment, self.host, machine, self._mirrors(), job.project_key)
            enter = f'. {shlex.quote(f"{install.prefix}/bin/activate")} && exec "$@"\n'
        to_install = install.bytes_needed() if install else 0
        needed = to_install + sum(path.stat().st_size for path in changed.values())
        if needed + _SPARE_BYTES > machine.free_bytes:
            raise DiskFullError(
                f"{self.host.name} needs about {progress.size(needed + _SPARE_BYTES)} for the environment and the "
                f"files, and the disk of {machine.base} has {progress.size(machine.free_bytes)} free.",
                f"free some space, or make {machine.base} a link to a folder on a larger disk; and let git ignore what "
                "the run does not need.",
            )
        job.use_environment(enter)
        with ThreadPoolExecutor() as pool:
            try:
                pushed = pool.submit(job.workspace.push, files, changed, selection.datasets)
                if install and to_install:
                    names = hub_models(self.models, command) if "HF_HUB_OFFLINE" not in variables else []
                    install.install(partial(self._start_downloads, job, install, names, variables) if names else None)
                pushed.result()
            except BaseException:  # such as Ctrl-C, which would otherwise wait for the upload
                self.host.cancel()
                raise
        command = ["train", "--detach", *(command[1:] if command[0] == "train" else ["--", *command])]
        if install and not {"HF_ENDPOINT", "HF_HUB_OFFLINE"} & variables.keys():
            variables |= self._reach_models(job, install, command, variables)
        job.start(key, command, variables, without_credentials(git_state(Path.cwd()) or b""))
        progress.note(f"running on {self.host.name}, in {job.path}. It goes on if this terminal closes.")

    def _recipe(self, job: Job) -> Recipe:
        matrix, machine = self.builder.project.matrix, job.machine
        cells = matrix.model_copy(update={"cells": (matrix.cell(self.cell),)}) if self.cell else matrix
        if machine.gpus:
            cell, reason = pick_cell(cells, machine.gpus, machine.driver, machine.platform)
            progress.note(f"using {cell.name}: {reason}")
        else:
            cell = matrix.cell(self.cell)
            progress.warn(f"{self.host.name} shows no NVIDIA GPU, so the run uses its CPUs, with {cell.name}.")
        if not cell.has_runtime:
            raise InputError(
                f"--host needs the runtime, and {cell.name} has Python {cell.python}.", "use 3.10 or later."
            )
        recipe = self.builder.recipe(cell, self.flavor, self.requirements, machine.platform)
        if recipe.programs and not self.image_for:
            progress.warn(
                f"only an image gets {', '.join(recipe.named_programs)}: install them on the machine yourself."
            )
        return recipe

    def _mirrors(self) -> list[Mirror]:
        """Those that --mirror names, or else every public one."""
        named = self.builder.mirrors.profiles
        return public_mirrors(list(BUILT_IN_MIRRORS.values()) if named == (Mirror(),) else named)

    def _image(self, job: Job, recipe: Recipe) -> str | None:
        if not self.image_for:
            return None
        if "docker" not in job.machine.programs or self.host.call("docker version >/dev/null 2>&1")[0]:
            progress.note(f"{self.host.name} has no Docker that this user may use, so the environment is installed")
        elif self._powers_off:
            progress.note("a container cannot power its machine off, so the environment is installed")
        else:
            return self.image_for(recipe)
        return None

    def _in_docker(self, job: Job, image: str, variables: dict[str, str]) -> str:
        with progress.task(f"pull {image} on {self.host.name}"):
            self.host.run("pull the image", 'docker image inspect "$1" >/dev/null 2>&1 || docker pull -q "$1"', image)
        settings = self.builder.project.matrix.run
        options = docker_options(settings if job.machine.gpus else settings.model_copy(update={"gpus": 0}))
        options += [f"--env={name}" for name in (*variables, *OWN_VARIABLES, "TORCHKILN_GIT_STATE")]
        options += [
            f"--env={IMAGE_VARIABLE}={image}",
            "--env=XDG_CACHE_HOME=/cache",
            f"--volume={job.machine.base}/cache:/cache",
        ]
        return (
            f"mkdir -p {shlex.quote(job.machine.base)}/cache\n"
            "user=$(id -u):$(id -g)\n"
            'case $(docker info --format "{{.SecurityOptions}}") in *rootless*) user=0:0 ;; esac\n'
            f'exec docker run --rm --user "$user" --volume "$PWD:{WORKSPACE}" {shlex.join([*options, image])} "$@"\n'
        )

    def _find_hub(self, install: RemoteInstall) -> str:
        """The one that answers the machine first, if any does."""
        hubs = hubs_to_try(install.mirrors, self.builder.mirrors.profiles, self.variables)
        # The answer is kept, so that only the first run waits for it. A hub that did not answer may do so later.
        script = "kept=$1/.hub-$2 python=$1/bin/python && shift 2\n"
        script += 'find "$kept" -size -2c -mmin +10 -delete 2>/dev/null || true\n'
        script += '[ -s "$kept" ] || { hub=$("$python" -I -c "$@") && echo "$hub" >"$kept"; }\ncat "$kept"'
        found = self.host.run("look for a hub", script, install.prefix, sha256_json(hubs)[:8], _FIND_HUB, *hubs)
        return found.decode().strip()

    def _start_downloads(
        self, job: Job, install: RemoteInstall, names: Sequence[str], variables: Mapping[str, str]
    ) -> None:
        """Nothing waits for them here: the run takes each file's lock in the cache, and reports any failure."""
        if hub := variables.get("HF_ENDPOINT") or self._find_hub(install):
            progress.note(f"download {', '.join(names)}, beside the install")
            script = 'for name; do setsid python -I -m kiln.hub "$name" </dev/null >/dev/null 2>&1 & done'
            job.enter(["sh", "-c", script, "sh", *names], {**variables, "HF_ENDPOINT": hub})

    def _reach_models(
        self, job: Job, install: RemoteInstall, command: Sequence[str], variables: Mapping[str, str]
    ) -> dict[str, str]:
        """Variables for the hub that answers first. With none, the models come through this computer beforehand."""
        if hub := self._find_hub(install):
            return {"HF_ENDPOINT": hub} if hub != HUB else {}
        own = os.environ.get("HF_ENDPOINT") or self.builder.mirrors.addresses("models")[0] or HUB
        fetches = [["kiln", "fetch", "--", name] for name in self.models]
        is_built_in = any(re.match(r"(?i)(--|KILN_)(data|config|model)\b", word) for word in (*command, *variables))
        progress.note(f"{self.host.name} reaches no model hub, so it gets only train's model, and those of --model")
        with hub_relay(own) as port:
            if is_built_in or fetches:
                relay = {
                    "HF_ENDPOINT": f"http://127.0.0.1:{self.host.forward_from_there(port)}",
                    "HF_HUB_DISABLE_XET": "1",
                }
                variables = {**variables, **relay, "KILN_FETCH_ONLY": "1"}
                for fetch in [*fetches, *([command] if is_built_in else [])]:
                    if status := job.enter(fetch, variables):
                        raise ChildFailedError(status)
        return {"HF_HUB_OFFLINE": "1"}


def hub_models(named: Sequence[str], command: Sequence[str]) -> list[str]:
    """Those whose weights the run is sure to need. A script's own --model may mean anything."""
    is_built_in = command[0] == "train" and not any(re.search(r"\.(py|sh)\b|^--$|pretrained", it) for it in command)
    words = [part for word in command for part in word.split("=", 1)]
    names = [*named, *[value for flag, value in pairwise(words) if flag == "--model" and is_built_in][-1:]]
    is_on_hub = re.compile(r"(?!timm/|torchvision/)\w[\w.-]*/[\w.-]+").fullmatch
    return [name for name in dict.fromkeys(names) if is_on_hub(name) and not Path(name).exists()]


def hubs_to_try(public: Sequence[Mirror], named: Sequence[Mirror], variables: Mapping[str, str]) -> list[str]:
    """A token goes to no mirror that the user did not name."""
    has_token = any(map(_HUB_TOKEN.fullmatch, variables))
    return list(dict.fromkeys(mirror.models or HUB for mirror in public if mirror in named or not has_token))


def attach(job: Job) -> int:
    if not job.follow():
        progress.note("detached, and the run goes on. The same command attaches again, and brings the result home.")
        return DETACHED
    return job.bring_home()


def _require_usable(command: Sequence[str], variables: Mapping[str, str]) -> None:
    if not command:
        raise InputError("--host needs a command.", "add one, as in: -- train --data pets")
    if name := next((name for name in variables if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)), None):
        raise InputError(f"a shell cannot set the variable {name}.", "use only letters, digits and _ in its name.")
