"""A machine is a folder, with the runtime's own code for starting, syncing and powering off. The test plays the job."""

import hashlib
import io
import json
import os
import pickle
import shutil
import time
import zipfile
from contextlib import ExitStack
from types import SimpleNamespace

from kiln.checkpoints import CheckpointDir
from kiln.jobs.child import Exit
from kiln.jobs.command import CommandChild, CommandLine
from kiln.launch.platforms import Cluster
from kiln.launch.rank import Ending, Outcome
from kiln.rundir.records import TrainingRecord
from kiln.rundir.secrets import Secrets
from kiln.settings import Settings
from kiln.settings.value_types import Address
from kiln.storage import Listed, ObjectMissingError, Unreachable
from kiln.sync.manifest import Archive
from kiln.sync.session import Sync

RECORDS = {"kiln-command.json", "summary.json", "events.jsonl"}


class Killed(BaseException):
    pass


class MemoryBucket:
    """Stands in for S3 where thousands of histories are played. After `allowance` calls, it raises `fault`."""

    address = Address("s3://tests/memory")

    def __init__(self):
        self.objects, self.allowance, self.fault = {}, float("inf"), None

    def _call(self):
        self.allowance -= 1
        if self.allowance < 0:
            raise self.fault or Unreachable("cannot reach it.", "")

    def list(self, start=""):
        self._call()
        return {key: Listed(len(content), 1, "") for key, content in self.objects.items() if key.startswith(start)}

    def read(self, name, start=None, end=None):
        self._call()
        if name not in self.objects:
            raise ObjectMissingError("it was deleted.", "")
        return self.objects[name][start:end]

    def write(self, name, content):
        self._call()
        assert name not in self.objects, "an object was overwritten"
        self.objects[name] = content

    def upload(self, file, name, on_bytes):
        self.write(name, file.read_bytes())

    def delete(self, name):
        self._call()
        self.objects.pop(name, None)

    def abort_uploads(self, start):
        self._call()


def weights(value):
    """In the format of torch.save, which takes long to import."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), pickle.dumps([value, "x" * 300]))
    return buffer.getvalue()


def value_in(content):
    return pickle.loads(zipfile.ZipFile(io.BytesIO(content)).read("archive/data.pkl"))[0]


def of_trainer(step, value=None):
    files = dict.fromkeys(("pytorch_model.bin", "training_args.bin", "optimizer.pt"), weights(value or step))
    files["trainer_state.json"] = json.dumps({"global_step": step}).encode()
    return {f"checkpoint-{step}/{name}": content for name, content in files.items()}


class Machine:
    def __init__(self, path, bucket):
        self.path, self.bucket, self.held = path, bucket, ExitStack()

    def catch_up(self, record, words=(), *, fresh=False):
        self.held.close()
        self.path.mkdir(exist_ok=True)
        self.record = record
        record.open()
        self.sync = Sync(record, self.bucket, Secrets(words, {}))
        return self.sync.catch_up(fresh=fresh)

    def write(self, files):
        for name, content in files.items():
            (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            os.utime(path, ns=(now := time.time_ns(), now))  # the file system's clock is coarse
        return self

    def push(self, *, is_last=False):
        self.sync.push(is_last=is_last)
        return self

    def pushed(self, **options):
        self.push(**options)
        return self.newest_save().files.keys() - RECORDS

    def newest_save(self):
        return (archive := Archive(self.bucket)).manifest(archive.saves[-1])

    def has(self, files):
        return all((self.path / name).is_file() and (self.path / name).read_bytes() == files[name] for name in files)


class CommandMachine(Machine):
    def start(self, *words, fresh=False, resume_args=None):
        """`argv` is then what would be run, or None if only an upload was left."""
        words, self.argv = ["a.py", *words], None
        settings = Settings(out=self.path, sync=self.bucket.address, fresh=fresh)
        self.child = CommandChild(
            CommandLine(words, words, "a.py"), settings, {}, torchrun=False, resume_args=resume_args
        )
        is_unsent = self.catch_up(self.child.record, words, fresh=fresh)
        if self.child.open(self.held, is_unsent=is_unsent):
            processes = SimpleNamespace(marked=dict, members=list, start=lambda argv, _: setattr(self, "argv", argv))
            self.child.start(processes, Cluster(), None)
            time.sleep(0.005 * fresh)
        return self

    def exit(self, status):
        self.child.end(outcome := self.child.outcome_of(Exit(status=status), Cluster()))
        return outcome

    def finish(self):
        self.exit(0)
        return self.pushed(is_last=True)


class TrainingMachine(Machine):
    """`train`'s own loop."""

    child = SimpleNamespace(words=(), script="", reason_to_stay_on=lambda outcome: None)

    def start(self, *, lr=0.1, steps=1000, fresh=False):
        self.catch_up(TrainingRecord(self.path), fresh=fresh)
        folder, identity = self.record.folder, {"format": 1, "steps": steps, "facts": {"--lr": lr}}
        if fresh:
            folder.set_aside()
        self.has_work = not (self.record.is_finished() and folder.read("identity.json") == identity)
        if self.has_work:
            folder.record()
            (self.path / "summary.json").unlink(missing_ok=True)
            folder.write_json("settings.json", {"batch_size": 1, "checkpoint_every": 1})
            folder.write_json("identity.json", identity)
        if fresh:
            folder.mark_fresh()
        return self

    def save(self, step, content=None, *, score=None):
        name = f"checkpoints/step-{step:010}" + ("-validated" if score else "")
        files = {
            "model.safetensors": content or weights(self.path.name),
            "state.json": json.dumps({"score": score}).encode(),
        }
        files["SHA256SUMS"] = "".join(
            f"{hashlib.sha256(each).hexdigest()}  {file}\n" for file, each in files.items()
        ).encode()
        self.write({f"{name}/{file}": each for file, each in files.items()})
        found = CheckpointDir(self.path / "checkpoints")
        for old in set(found.names()) - {*found.names()[:2], *found.by_score()[:1]}:
            shutil.rmtree(found.folder / old)
        return self

    def exit(self, status, model=b"the model"):
        if not status:
            self.record.folder.record(["model.safetensors"])
            self.write({"model.safetensors": model}).record.folder.write_json(
                "model.json", {"files": ["model.safetensors"]}
            )
        self.record.folder.write_json(
            "summary.json", {"status": "failed" if status else "done", "steps": self.newest[0]}
        )
        return Outcome(Ending.FAILED if status else Ending.DONE, status)

    @property
    def checkpoints(self):
        return CheckpointDir(self.path / "checkpoints").names()

    @property
    def newest(self):
        """Its step, and what it holds."""
        for name in self.checkpoints:
            return int(name.split("-")[1]), value_in(
                (self.path / "checkpoints" / name / "model.safetensors").read_bytes()
            )
        return 0, None
