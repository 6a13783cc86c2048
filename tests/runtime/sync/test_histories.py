"""Two machines and a bucket, through saves, kills, deletions, outages, a second command and shutdowns.

The bucket is in memory, and the test plays the job. `HISTORIES=10000` plays that many, `SEED` other ones, and
`SHRINK=1` shortens one that fails.
"""

import os
import shutil
import tempfile
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from kiln.errors import KilnError
from kiln.jobs import shutdown
from kiln.rundir import completeness, records
from kiln.rundir.secrets import Secrets
from kiln.settings import Settings
from kiln.sync import manifest, restore
from kiln.sync.manifest import Archive
from kiln.sync.session import Sync
from tests.runtime.sync.machines import (
    CommandMachine,
    Killed,
    MemoryBucket,
    TrainingMachine,
    of_trainer,
    value_in,
    weights,
)

MACHINE = st.sampled_from([0, 0, 1])
RARELY = st.sampled_from([False, False, False, True])
PAIR = ("model.pt", "optimizer.pt")


class Checkpoint(NamedTuple):
    step: int
    ancestors: frozenset[int]


class Histories(RuleBasedStateMachine):
    @initialize(layout=st.sampled_from(["loose files", "numbered folders", "train's own"]))
    def begin(self, layout):
        self.layout, self.bucket, self.ids = layout, MemoryBucket(), count(1)
        self.folder = Path(tempfile.mkdtemp(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None))
        kind = TrainingMachine if layout == "train's own" else CommandMachine
        self.machines = [kind(self.folder / name, self.bucket) for name in "ab"]
        self.checkpoints: dict[int, Checkpoint] = {}
        self.running: dict[int, int | None] = {}
        """The checkpoint that each running machine has last saved or resumed from."""
        self.uploaded, self.results, self.is_down = set(), set(), False
        self.start(0, is_other=False, resumes=True, fresh=False)

    def teardown(self):
        if hasattr(self, "folder"):
            for machine in self.machines:
                machine.held.close()
            shutil.rmtree(self.folder)

    @rule(
        at=MACHINE,
        is_other=RARELY,
        resumes=st.sampled_from([True, True, False]),
        fresh=st.sampled_from([False] * 7 + [True]),
    )
    def start(self, at, is_other, resumes, fresh):
        """A running machine is killed first, and keeps its disk."""
        machine, is_own = self.machines[at], self.layout == "train's own"
        self.running.pop(at, None)
        with self.link():
            try:
                machine.start(steps=1000 + is_other, fresh=fresh) if is_own else machine.start(
                    *["--other"] * is_other, fresh=fresh
                )
            except KilnError:
                return
            if not (machine.has_work if is_own else machine.argv):
                return
            found = self.on_disk(machine)
            # It may not be the bucket's newest: this machine's own may be newer, and not uploaded.
            assert found or fresh or self.is_down or not self.newest_in_bucket(machine), (
                "the checkpoint was not restored"
            )
            self.running[at] = found if resumes or is_own else None

    @rule(at=MACHINE, uploads=st.sampled_from([True, True, False]))
    def save(self, at, uploads):
        if at in self.running:
            machine, (number, step) = self.machines[at], self.next_checkpoint(at)
            if self.layout == "train's own":
                machine.save(step, weights(number))
            else:
                machine.write(self.files_of(number, step))
                for old in set(machine.path.glob("checkpoint-*")) - {machine.path / f"checkpoint-{step}"}:
                    shutil.rmtree(old)
            self.running[at] = number
            if uploads:
                self.upload(at, calls=None)

    @rule(at=MACHINE, calls=st.none() | st.integers(0, 12))
    def upload(self, at, calls):
        """The machine dies after so many calls to the bucket."""
        if at in self.running:
            with self.link(calls, at), suppress(KilnError):
                self.machines[at].push()

    @rule(
        at=MACHINE, files=st.integers(0, 1), is_cut=st.booleans(), uploads=st.booleans(), only_the_script=st.booleans()
    )
    def kill_within_a_save(self, at, files, is_cut, uploads, only_the_script):
        # Before its first upload, nothing shows that two loose files belong together.
        if at in self.running and self.layout != "train's own" and self.uploaded & self.line_of(self.running[at]):
            *whole, (name, content) = list(self.files_of(*self.next_checkpoint(at)).items())[: files + 1]
            self.machines[at].write(dict(whole) | {name: content[:-9] if is_cut or files else content})
            if uploads:
                self.upload(at, calls=None)
            if only_the_script:
                self.end(at, status=137, model=None)
            self.running.pop(at, None)

    @rule(
        at=MACHINE,
        status=st.sampled_from([0, 0, 75]),
        model=st.sampled_from(["final.bin", "data.part/final.bin", "previous/final.bin"]),
    )
    def end(self, at, status, model):
        """With --shutdown-when ended."""
        if at not in self.running:
            return
        machine, result = self.machines[at], None if status else f"result {next(self.ids)}".encode()
        if self.layout == "train's own":
            self.save(at, uploads=False)
            outcome = machine.exit(status, result)
        else:
            outcome = machine.write({model: result} if result else {}).exit(status)
        last, is_off = self.running.pop(at), []
        with self.link():
            is_uploaded = False
            with suppress(KilnError):
                is_uploaded = bool(machine.push(is_last=True))
            power = shutdown.Shutdown(
                Settings(sync=self.bucket.address, shutdown_when="ended", shutdown_command="'true'")
            )
            power._power_off, power._is_attended = lambda: is_off.append(True), False
            with mock.patch.object(shutdown, "SyncProcess", lambda record, *_: self.sync_again(record)):
                power.after(outcome, machine.child, machine.record, is_cancelled=False, is_uploaded=is_uploaded)
        if is_off:
            assert not result or result in self.restorable()[1], "it powered off, and the result is only on its disk"
            self.results |= {result} - {None}
            # After a kill within a save, the last whole checkpoint may have been overwritten before its upload.
            if last and last == self.on_disk(machine, strict=False):
                assert self.is_restorable(last), "it powered off, and the checkpoint is only on its disk"

    @rule(at=MACHINE, everything=st.booleans())
    def delete(self, at, everything):
        self.running.pop(at, None)
        path = self.machines[at].path
        for each in [path] if everything else [*path.glob("checkpoint*"), *path.glob("*.pt"), *path.glob("final.bin")]:
            shutil.rmtree(each, ignore_errors=True) if each.is_dir() else each.unlink(missing_ok=True)

    @rule(is_down=RARELY)
    def outage(self, is_down):
        self.is_down = is_down

    @invariant()
    def nothing_that_was_uploaded_is_lost(self):
        if hasattr(self, "bucket"):
            checkpoints, results = self.restorable()
            self.uploaded |= checkpoints
            self.results |= results
            assert self.results <= results, "a finished result was removed"
            assert all(self.is_restorable(each, checkpoints) for each in self.uploaded), "a checkpoint was lost"

    def is_restorable(self, number, found=None):
        """Itself, or one that has taken its place."""
        own = self.checkpoints[number]
        return any(
            number in self.line_of(each) or (self.layout != "loose files" and self.checkpoints[each].step >= own.step)
            for each in (self.restorable()[0] if found is None else found)
        )

    def restorable(self):
        """The whole checkpoints and the results that `kiln runs pull` can get, from any generation."""
        archive, checkpoints, results = Archive(self.bucket), set(), set()
        for save in {save.generation: save for save in archive.saves}.values():
            files = self.contents_of(archive, save)
            checkpoints |= self.whole_among(files)
            results |= {content for content in files.values() if content.startswith(b"result ")}
        return checkpoints, results

    def newest_in_bucket(self, machine):
        archive = Archive(self.bucket)
        is_current = archive.saves and not machine.sync.pusher.state.has_started_over(machine.record)
        return is_current and self.whole_among(self.contents_of(archive, archive.saves[-1]))

    def contents_of(self, archive, save):
        return {path: self.bucket.objects[entry.key] for path, entry in archive.manifest(save).files.items()}

    def on_disk(self, machine, *, strict=True):
        paths = (
            path
            for pattern in ("*.pt", "checkpoint-*/*", "checkpoints/step-*/*")
            for path in machine.path.glob(pattern)
        )
        files = {str(path.relative_to(machine.path)): path.read_bytes() for path in paths}
        try:
            return max(self.whole_among(files), key=lambda each: self.checkpoints[each].step, default=None)
        except Exception:
            if strict and not self.is_down:  # only the bucket can mend it
                raise
            return None

    def whole_among(self, files):
        """Fails on a checkpoint that is cut off, or mixed from two saves."""
        units = {}
        for path, content in files.items():
            if path.startswith("checkpoint") or path in PAIR:
                units.setdefault(path.rpartition("/")[0], {})[path.rpartition("/")[2]] = content
        found = set()
        for unit in units.values():
            values = {
                value_in(content) for name, content in unit.items() if name.endswith((".pt", ".bin", ".safetensors"))
            }
            size = {"loose files": 2, "numbered folders": 4}.get(self.layout, 3)
            assert (len(values), len(unit)) == (1, size), f"a checkpoint is not whole: {values} in {list(unit)}"
            found |= values
        return found

    def next_checkpoint(self, at):
        parent, number = self.running[at], next(self.ids)
        self.checkpoints[number] = Checkpoint(self.checkpoints[parent].step + 1 if parent else 1, self.line_of(parent))
        return number, self.checkpoints[number].step

    def line_of(self, number):
        return self.checkpoints[number].ancestors | {number} if number else frozenset()

    def files_of(self, number, step):
        return dict.fromkeys(PAIR, weights(number)) if self.layout == "loose files" else of_trainer(step, number)

    def sync_again(self, record):
        sync = Sync(record, self.bucket, Secrets((), {}))
        return mock.Mock(finish=lambda *_, **__: sync.push(is_last=True))

    @contextmanager
    def link(self, calls=None, at=None):
        self.bucket.allowance = 0 if self.is_down else float("inf") if calls is None else calls
        self.bucket.fault = None if self.is_down else Killed()
        try:
            yield
        except Killed:
            self.running.pop(at, None)
        finally:
            self.bucket.allowance = float("inf")


def play(histories):
    options = {"max_examples": histories, "stateful_step_count": 20, "deadline": None, "database": None}
    phases = [Phase.generate, *([Phase.shrink] if "SHRINK" in os.environ else [])]
    chosen = settings(**options, phases=phases, suppress_health_check=list(HealthCheck), report_multiple_bugs=False)
    run_state_machine_as_test(seed(int(os.environ.get("SEED", 0)))(lambda: Histories()), settings=chosen)


@pytest.fixture(autouse=True)
def without_waiting(later, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(completeness.Completeness, "_open_for_writing", {})
    monkeypatch.setattr(
        shutdown, "time", mock.Mock(wraps=shutdown.time, sleep=mock.Mock(side_effect=KeyboardInterrupt))
    )
    monkeypatch.setattr(os, "isatty", lambda descriptor: False)


@pytest.mark.timeout(0)
def test_no_history_loses_a_checkpoint_or_a_result():
    play(int(os.environ.get("HISTORIES", 60)))


@pytest.mark.ci
def test_it_notices_a_second_command_that_erases_the_first_ones_result(monkeypatch):
    monkeypatch.setattr(manifest.Manifest, "is_final", False)
    monkeypatch.setattr(records.CommandRecord, "identity", lambda self: {})
    monkeypatch.setattr(records.CommandRecord, "destroys", lambda *_: False)
    monkeypatch.setattr(Histories, "is_restorable", lambda *_: True)  # so that only a result counts
    with pytest.raises(AssertionError, match="a finished result was removed"):
        play(1000)


@pytest.mark.ci
def test_it_notices_a_deleted_checkpoint_that_is_not_restored(monkeypatch):
    monkeypatch.setattr(restore, "superseded", lambda deleted, new: set(deleted))
    with pytest.raises(AssertionError, match="the checkpoint was not restored"):
        play(1000)
