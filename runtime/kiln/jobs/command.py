"""A user's script or program as the supervisor's child: its command line, its environment and its attempts."""

import json
import os
import re
import shlex
import shutil
import stat
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kiln.console import first_few
from kiln.data.tables import SUFFIXES
from kiln.errors import InputError, print_stderr
from kiln.jobs.child import Child, Exit, failure_of, lost_rank, oom_kills, stalled
from kiln.jobs.recorder import Recorder
from kiln.launch.platforms import Cluster
from kiln.launch.processes import Processes
from kiln.launch.rank import LAST_STEP, STARTED_AT, SWITCHES, TUNING, Ending, Outcome, started_at
from kiln.launch.rendezvous import Start
from kiln.observe.events import REPORT_TO
from kiln.observe.terminal import format_duration, limit_line
from kiln.plan import Measurements, Plan, Workload, make_plan
from kiln.plan.data_loading import export_plan
from kiln.plan.script import TUNED
from kiln.run_files import ATTEMPTS, COMMAND, STUDY, WRITTEN
from kiln.rundir.completeness import (
    Files,
    checkpoint_of,
    command_files,
    is_aside,
    is_output,
    is_weights,
    may_hold_state,
)
from kiln.rundir.folder import Attempts, UploadTime, file_system_time, uploaded_checkpoint_bytes
from kiln.rundir.manage import keep_earlier_files, settle_earlier_files
from kiln.rundir.records import CommandRecord
from kiln.rundir.secrets import CREDENTIAL_SUFFIXES, Secrets, credential_files_in
from kiln.settings import Settings
from kiln.settings.declaration import Job, settings_for, variable_of
from kiln.settings.value_types import seconds_of
from kiln.signals import PAUSED, STOP_SIGNALS
from kiln.sync.manifest import files_of
from kiln.system.checks import require_usable_machine, warn_about_shared_memory
from kiln.system.environment import find_platform
from kiln.system.machine import Gpu, Machine, omp_threads
from kiln.trainer.session import check_allocator, check_monitoring_settings, torch_release

_SHELL_SUFFIXES = (".sh", ".bash")

_FIRST_WITH_EXPANDABLE_SEGMENTS = (2, 1)

_SECONDS_TO_STOP = 30
_NOT_RESULTS = (".", "__pycache__", "models--", "datasets--", "site-packages", "node_modules", "wandb")
_SMALLEST_UNKNOWN_RESULT = 2**20
_SETUP_FILE = re.compile(r"(^|[-_.])(args|config|cfg|hparams|meta|vocab|tokenizer|spiece)[-_.]")
"""Scripts write these before their first step."""


@dataclass(frozen=True)
class CommandLine:
    words: list[str]
    """As they were typed after train's own flags, with the `-m` or `--`."""
    argv: list[str]
    name: str
    script: Path | None = None

    @property
    def shell_text(self) -> str:
        """The start of a shell script, which `set -x` would print."""
        if not self.script or self.argv[0] == sys.executable:
            return ""
        with self.script.open(errors="replace") as file:
            return file.read(2**16)


def command_line_of(words: list[str]) -> CommandLine:
    marker = words[0] if words[0] in ("-m", "--") else None
    if not (given := words[1:] if marker else words):
        what, example = (
            ("module", "-m my_package.train") if marker == "-m" else ("command", "-- accelerate launch a.py")
        )
        raise InputError(f"no {what} follows {marker}.", f"give one, such as: train {example}")
    path = Path(given[0])
    if marker == "-m":
        if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", given[0]) or (path.suffix == ".py" and path.is_file()):
            raise InputError(f"{given[0]} is not a module's name.", "give a name such as my_package.train, or drop -m.")
        return CommandLine(words, [sys.executable, "-m", *given], given[0])
    if marker and not path.is_file() and shutil.which(given[0]):
        return CommandLine(words, given, path.name)
    _require_script(path, may_be_program=bool(marker))
    if (interpreter := _interpreter_of(path)) is None:
        return CommandLine(words, [sys.executable, "--", *given], path.name, path)
    return CommandLine(words, [*interpreter, os.path.join(".", given[0]), *given[1:]], path.name, path)  # noqa: PTH118


def _require_script(script: Path, *, may_be_program: bool) -> None:
    if script.is_dir():
        raise InputError(f"{script} is a folder, not a script.", f"to train on it, use: train --data {script}")
    if not script.is_file():
        fix = "check the path; in a container, mount its folder."
        if may_be_program and re.search(r"[=\s]", str(script)):
            fix = (
                "give the program and each argument apart; put `env` before NAME=VALUE, or `sh -c` before a whole line."
            )
            raise InputError("the word after -- is not a program.", fix)
        if may_be_program:
            raise InputError(f"there is no program or script {script}.", f"install the program, or {fix}")
        if shutil.which(script):
            fix = f"to run the program, put -- before it: train -- {script} …"
        elif not script.suffix:
            fix += " If this was meant as a flag's value: flags such as --lora and --fsdp take none."
        raise InputError(f"there is no script {script}.", fix)
    if script.suffix.lower() in SUFFIXES:
        raise InputError(f"{script} is data, not a script.", f"to train on it, use: train --data {script}")
    if script.suffix.lower() == ".ipynb":
        raise InputError(
            f"{script} is a notebook, not a script.", f"convert it: jupyter nbconvert --to script {script}"
        )


def _interpreter_of(script: Path) -> list[str] | None:
    """None for Python, which is always this one. A compiled program needs no interpreter."""
    if script.suffix.lower() == ".py":
        return None
    try:
        with script.open("rb") as file:
            line = file.readline(256)
    except OSError as error:
        raise InputError(f"cannot read {script}: {error.strerror}.", "check its permissions.") from None
    if line.startswith(b"\x7fELF"):
        return []
    text = line.decode("utf-8-sig", errors="replace")
    named = text[2:].strip().split(None, 1) if text.startswith("#!") else []
    if "python" in " ".join(named) or not (named or script.suffix.lower() in _SHELL_SUFFIXES):
        return None
    if b"\r" in line or line.startswith(b"\xef\xbb\xbf"):
        cause = f"{script} has Windows line endings or a byte-order mark, which a shell takes for part of a command."
        raise InputError(cause, rf"remove them: sed -i '1s/^\xef\xbb\xbf//; s/\r$//' {script}")
    interpreter = named or ["bash"]
    if not shutil.which(interpreter[0]):
        raise InputError(f"{script} needs {interpreter[0]}, which was not found.", "install it, or change the #! line.")
    return interpreter


_SITE = Path(__file__).parents[1] / "launch/site"


def prepare_environment(machine: Machine, settings: Settings, *, processes: int) -> None:
    if not settings.allocator and (torch_release() or (0, 0)) < _FIRST_WITH_EXPANDABLE_SEGMENTS:
        settings = replace(settings, allocator="default")
    machine = check_allocator(machine, settings)
    warn_about_shared_memory(machine)
    plan = make_plan(machine, settings, Measurements(workload=Workload(convolutional=True)))
    export_plan(plan, machine, os.environ)
    _export_torch_settings(plan, settings, cpus=machine.cpus / processes)
    if settings.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif settings.device.startswith("cuda:"):
        os.environ["CUDA_VISIBLE_DEVICES"] = machine.gpus[machine.index_of(settings.device)].uuid


def _export_torch_settings(plan: Plan, settings: Settings, *, cpus: float) -> None:
    if settings.threads or not omp_threads():  # torch counts the host's cores, not the container's quota
        os.environ["OMP_NUM_THREADS"] = str(settings.threads or max(1, int(cpus)))
    switches = {
        "tf32": plan.tf32.value,
        "no-tf32": settings.tf32 is False,
        "cudnn-autotune": plan.cudnn_autotune.value,
        "watch-shapes": plan.cudnn_autotune.value and plan.cudnn_autotune.is_auto,
        "deterministic": plan.deterministic.value,
    }
    tuning = {name: value for name in TUNED if (value := getattr(settings, name)) is not None}
    if is_tuned := settings.optimize or tuning:
        os.environ[TUNING] = json.dumps(
            tuning | {"optimize": settings.optimize, "deterministic": settings.deterministic}
        )
    if any(switches.values()) or is_tuned or settings.out:
        os.environ[SWITCHES] = " ".join(name for name, is_on in switches.items() if is_on)
        paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path != str(_SITE)]
        os.environ["PYTHONPATH"] = os.pathsep.join([str(_SITE), *paths])


class CommandChild(Child):
    is_built_in = False
    record: CommandRecord | None

    def __init__(
        self,
        command: CommandLine,
        settings: Settings,
        given: dict[str, Any],
        *,
        torchrun: bool,
        resume_args: list[str] | None,
    ) -> None:
        """`given` has the settings that the user gave, as they are stored."""
        super().__init__(settings, CommandRecord(settings.out) if settings.out else None)
        self._command, self._torchrun, self._resume_args = command, torchrun, resume_args
        self.words, self.script = [*command.words, *(resume_args or ())], command.shell_text
        # Only its author knows whether a command can start again, and how long it may be silent.
        if "max_restarts" not in given and not (torchrun and self.cluster.elastic):
            self.max_restarts = 0
        if "stall_timeout" in given and self.is_main:  # ranks on other nodes seldom print, and exit with node 0
            self.stall_seconds = seconds_of(settings.stall_timeout)
        hidden = Secrets(self.words, os.environ, self.script).arguments
        self._stored: dict[str, Any] = {
            "name": command.name,
            "command": hidden[: len(command.words)],
            "cwd": Path.cwd(),
        }
        self._stored |= {"settings": given, "torchrun": torchrun, "has_secrets": hidden != self.words}
        self._stored |= {} if resume_args is None else {"resume_args": hidden[len(command.words) :]}
        self._gpus: tuple[Gpu, ...] = ()
        self._driver: str | None = None
        self._recorder: Recorder | None = None
        self._upload_time: UploadTime | None = None
        self._own_outcome: Outcome | None = None
        self._began = 0

    def require_own_folder(self) -> None:
        """In a project's folder, the user's own edits could not be told from what the command writes."""
        assert self.record
        settings, folder = self.settings, self.record.path
        check_monitoring_settings(settings)
        self.record.require_free()
        if (held := self._code_in(folder)) and (settings.sync or settings.fresh):
            flag = "--sync would upload" if settings.sync else "--fresh would move"
            cause = f"--out {folder} holds {held}, and {flag} every file that changes there, your own too."
            raise InputError(cause, f"give the run a folder of its own, such as {folder / 'runs/1'}.")

    def prepare(self) -> None:
        settings = self.settings
        machine = require_usable_machine(device=settings.device, out=settings.out)
        self.ranks, self._driver = self.count_ranks(machine) if self._torchrun else 0, machine.driver
        prepare_environment(machine, settings, processes=self.ranks or 1)
        if settings.device != "cpu" and machine.gpus:
            self._gpus = (machine.gpus[machine.index_of(settings.device)],) if ":" in settings.device else machine.gpus

    def open(self, held: ExitStack, *, is_unsent: bool) -> bool:
        assert self.record
        record, folder, words = self.record, self.record.folder, self._stored["command"]
        if moved := settle_earlier_files(record):  # of a start that was killed
            print_stderr(moved)
        if folder.is_fresh(self.settings):
            if record.exists():
                aside = folder.move_aside([*(path for path in record.files() if not is_aside(path)), ATTEMPTS])
                print_stderr(f"the earlier run in this folder was moved to {aside}")
                time.sleep(0.02)  # the file system's clock is coarse
                Attempts(since=file_system_time(folder)).write(folder)
            folder.mark_fresh()
        elif (earlier := record.command()) not in (None, words):
            kept = ", in the bucket as its last generation" if self.settings.sync else ""
            print_stderr(
                f"this folder holds the files of another command, and they are kept{kept}: {shlex.join(earlier)}"
            )
        elif is_unsent:
            print_stderr("this run had finished, and only its upload was left")
            return False
        older = command_files(record.path, 0).keys() - record.files(self._synced()).keys() if self.settings.sync else ()
        if others := sorted(path for path in older if not is_aside(path)):
            cause = f"files that were in {record.path} before this run are not uploaded"
            print_stderr(f"{cause} ({len(others):,}): {first_few(others)}")
        self._recorder = Recorder(
            record, self._stored, self.settings, self._gpus, lambda: self._processes.members(), held
        )
        self._upload_time = UploadTime.of(folder, self.settings, self._recorder.stream.emit)
        return True

    def start(self, processes: Processes, cluster: Cluster, start: Start) -> None:
        self._processes, self._oom_kills = processes, oom_kills()
        record, recorder, argv = self.record, self._recorder, self._command.argv
        # A `train` that the command starts must not sync, notify or power off a second time.
        own = {variable_of("shutdown_when"), *([] if self.ranks else [STARTED_AT])}
        own |= set(map(variable_of, [*settings_for(Job.SCRIPT_WITH_OUT), "json"])) if record else set()
        environ = {"PYTHONUNBUFFERED": "1"} | {name: text for name, text in os.environ.items() if name not in own}
        environ |= {variable_of("out"): str(record.path.absolute())} if record else {}
        if recorder:
            recorder.drop_half_written()
        # Every node must come to the same answer, so it is what the shared folder holds.
        files = record.files(self._synced()) if record and record.exists() and self._resume_args is not None else {}
        is_resuming = any(map(_looks_like_a_checkpoint, files))
        if record and recorder:
            continues = record.command() == self._stored["command"] and not record.is_finished()
            if record.exists() and not self._code_in(record.path):
                has_resumed = is_resuming or Attempts.of(record.folder).is_resuming
                keep_earlier_files(record, self._synced(), continues=continues, is_resuming=has_resumed)
            recorder.begin(driver=self._driver, nodes=self.cluster.nodes, continues=continues, is_resuming=is_resuming)
            self._began = self._began or Attempts.of(record.folder).last_began
            environ[REPORT_TO] = os.fspath(recorder.progress.path)
            environ[LAST_STEP] = str(recorder.progress.step if continues else 0)
            environ[SWITCHES] = environ.get(SWITCHES, "") + " resuming" * is_resuming
        argv = [*argv, *(self._resume_args or ())] if is_resuming else argv
        if self.ranks:
            self.start_ranks(processes, cluster, start, argv, processes.marked(environ))
        else:
            processes.start(argv, processes.marked(environ))

    def poll(self) -> int:
        if self._recorder:
            self._recorder.poll()
        return 0

    def seconds_to_stop(self) -> float:
        if not self.settings.time_limit:
            return super().seconds_to_stop()
        needed = float(_SECONDS_TO_STOP)
        if self.record and self._recorder:
            needed += 2 * (self._recorder.progress.step_seconds + self._recorder.progress.save_seconds)
            needed += (
                self._upload_time.seconds(uploaded_checkpoint_bytes(self.record.folder)) if self._upload_time else 0
            )
        return min(needed, seconds_of(self.settings.time_limit) / 2)

    def outcome_of(self, exit: Exit, cluster: Cluster) -> Outcome:
        status, name, failure = exit.status, self._command.name, None
        if status and not exit.stop and not exit.silence and status - 128 in STOP_SIGNALS:  # signalled by someone else
            exit = replace(exit, signal_number=status - 128)
        exit = replace(exit, is_at_time_limit=exit.is_at_time_limit or status == PAUSED)
        if exit.silence:
            outcome = stalled(name, exit.silence, Ending.CRASHED)
        elif stop := exit.stop:
            outcome = stop if exit.is_at_time_limit or status is None else replace(stop, status=status)
        elif status is None:
            outcome = lost_rank(cluster, None)
        elif status:
            failure = failure_of(name, status, exit.output, has_oom_kill=oom_kills() > self._oom_kills)
            outcome = Outcome(Ending.CRASHED, status, failure.cause, failure.fix)
        else:
            outcome = Outcome(Ending.DONE, 0)
        if self.record and self._recorder:
            self._recorder.exited(
                exit, outcome, failure, is_script=self._command.argv[0] == sys.executable and not self.ranks
            )
            with suppress(OSError):  # the next start tries again
                if moved := settle_earlier_files(self.record):
                    self._recorder.note(moved)
        self._own_outcome = outcome if failure or exit.stop else None
        return outcome

    def restarting(self, cause: str, restarts: int, most: int) -> None:
        # An elastic job also restarts when its nodes change, which is not counted.
        what = "restarting the script" if self.ranks and self.cluster.elastic else f"restart {restarts} of {most}"
        (self._recorder.note if self._recorder else print_stderr)(f"{what}: {cause}")

    def end(self, outcome: Outcome) -> None:
        summary = self._recorder.end(outcome) if self._recorder else None
        if outcome.status == PAUSED and self.record:
            outcome = replace(outcome, cause=f"paused at the time limit; {self._next_start()}")
        # Without a run folder, the command's own words and status say it all.
        if outcome.cause and (self.record or outcome != self._own_outcome):
            print_stderr(outcome)
        if self.record and self._recorder and summary:
            if summary.get("limit") and outcome.state != "failed":
                print_stderr(limit_line(summary["limit"]))
            if outcome.state == "done":
                print_stderr(f"done: {self._closing_words(summary)}")
            if summary.get("cost"):
                print_stderr(summary["cost"]["text"])
            if held_back := credential_files_in(self.record.path) if self.settings.sync else []:
                print_stderr(f"these may hold credentials, and are not uploaded: {first_few(held_back)}")
            print_stderr(f"the run is in {self.record.path}")
            self._recorder.write_summary(summary)

    def result(self) -> tuple[dict[str, Any], str]:
        summary = self.record.summary() if self.record else {}
        return summary, self._closing_words(summary) if summary else ""

    def reason_to_stay_on(self, outcome: Outcome) -> str | None:
        if (reason := super().reason_to_stay_on(outcome)) or not (record := self.record) or not record.exists():
            return reason
        synced, uploaded = self._synced(), f"{record.path}, which is all that is uploaded."
        linked = {os.path.realpath(record.path / path) for path in synced if may_hold_state(path)}
        began = self._began or Attempts.of(record.folder).last_began
        if outside := sorted(_new_weights(self._places(), began) - linked):
            return f"the command seems to have written {first_few(outside)}, outside {uploaded}"
        # A name such as .env says what a file is. One such as cartpole.env does not.
        unsure = [path for path in credential_files_in(record.path) if Path(path).suffix in CREDENTIAL_SUFFIXES]
        if unsure := [path for path in unsure if (record.path / path).lstat().st_mtime_ns >= began]:
            return f"the command has written {first_few(unsure)}, which may hold credentials, and is not uploaded."
        if outcome.state != "failed" and all(map(is_output, record.files(synced))):
            return f"the command has written nothing but logs to {uploaded}"
        return None

    def results_outside(self, folder: Path) -> list[str]:
        linked = [os.path.realpath(path) for path in (folder, *folder.iterdir())]
        written = _new_weights(self._places(), int(started_at() * 1e9))
        return sorted(path for path in written if not any(Path(path).is_relative_to(each) for each in linked))

    def _places(self) -> list[Path]:
        """Where the command may write: the working directory, what its arguments name, and the platform's disks."""
        parts = (Path(os.path.expanduser(part)) for word in self.words for part in re.split(r"[=\s]", word) if part)  # noqa: PTH111
        links = (
            path
            for folder in (Path(), self.record.path if self.record else Path())
            for path in folder.iterdir()
            if path.is_symlink()
        )
        site = find_platform()
        return [Path.cwd(), *parts, *links, *([*site.persistent_disks, *site.ephemeral_disks] if site else ())]

    def _synced(self) -> Files:
        return files_of(self.uploaded())

    def _code_in(self, folder: Path) -> str | None:
        places = {"the working directory": Path.cwd(), self._command.name: self._command.script}
        return next(
            (name for name, path in places.items() if path and path.resolve().is_relative_to(folder.resolve())), None
        )

    def _next_start(self) -> str:
        """Promises only what is known."""
        if self._resume_args:
            return f"the same command starts it again, with {shlex.join(self._stored['resume_args'])}"
        if self._resume_args is not None or (self.record and Attempts.of(self.record.folder).is_resuming):
            return "run the same command again to resume"
        return (
            f"the same command starts {self._command.name} again, which resumes only if it looks for its checkpoint. "
            'If it needs arguments for that, add --resume-args "…"'
        )

    def _closing_words(self, summary: dict[str, Any]) -> str:
        steps = f", at step {summary['steps']:,}" if summary["steps"] else ""
        return f"{self._command.name} finished in {format_duration(summary['seconds'])}{steps}"


def _looks_like_a_checkpoint(path: str) -> bool:
    name = path.rpartition("/")[2]
    return not _SETUP_FILE.search(name) and (
        may_hold_state(path) or bool(re.search(r"(state|checkpoint|ckpt).*\.json$", name) and not is_aside(path))
    )


def _new_weights(places: list[Path], since: int) -> set[str]:
    """Real paths of weights, and of any large file that is no log. Downloads and the files of jobs do not count."""
    caches = (os.environ.get(name) for name in ("HF_HOME", "TORCH_HOME", "MODELSCOPE_CACHE", variable_of("cache")))
    seen, paths, found = {"/proc", "/sys", "/dev", *(os.path.realpath(each) for each in caches if each)}, [], set()
    for place in map(os.path.realpath, places):
        paths.append(place)
        for parent, folders, files in os.walk(place):
            if parent in seen or {COMMAND, STUDY, WRITTEN}.intersection(files):
                folders.clear()
                continue
            seen.add(parent)
            folders[:] = [name for name in folders if not name.startswith(_NOT_RESULTS)]
            paths += [f"{parent}/{name}" for name in files]
    for path in filter(may_hold_state, paths):
        with suppress(OSError):
            status = os.lstat(path)
            is_new = stat.S_ISREG(status.st_mode) and status.st_mtime_ns >= since
            if is_new and (is_weights(path) or checkpoint_of(path) or status.st_size > _SMALLEST_UNKNOWN_RESULT):
                found.add(path)
    return found
