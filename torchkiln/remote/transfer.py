"""Files to the machine and back: only the changes go, and the result comes home whole, over nothing of the user's."""

import filecmp
import json
import os
import re
import shlex
import shutil
import subprocess
import tarfile
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from filelock import FileLock, Timeout

from torchkiln import progress
from torchkiln.errors import BuilderError, InputError, MachineError
from torchkiln.files import require_space, sha256_file, write_text
from torchkiln.remote.selection import OUTSIDE, RESULTS_MARK, RUN_FOLDER_FILES, STATE
from torchkiln.remote.ssh import SSH_FAILED, ConnectionLostError, Host, feed

_STAYS_THERE = re.compile(
    r"(^|/)(\.git|\.torchkiln(?!/data/)|__pycache__|compile-cache|\.sync|\.lock|\.kiln-(job|reserve)"
    r"|\.[^/]*\.kiln-kept)(/|$)"
)
_CHUNK_BYTES = 2**20
_RSYNC_CUT_OFF = (10, 12, SSH_FAILED)

Signature = tuple[int, int]
"""A file's size, and its time in nanoseconds."""


def signature(path: Path) -> Signature | None:
    try:
        return (status := path.stat()).st_size, status.st_mtime_ns
    except OSError:
        return None


@dataclass(frozen=True)
class Folder:
    """One on the machine."""

    host: Host
    path: str
    has_rsync: bool

    def listing(self) -> dict[str, Signature]:
        script = '[ -d "$1" ] || exit 0\ncd "$1"\nfind -L . -type f -printf "%s %T@ %P\\0" 2>/dev/null || true'
        rows = (
            row.split(" ", 2)
            for row in os.fsdecode(self.host.run("list its files", script, self.path)).split("\0")[:-1]
        )
        return {
            name: (int(size), int(f"{time.partition('.')[0]}{time.partition('.')[2]:0<9.9}"))
            for size, time, name in rows
        }

    def remove(self, names: Sequence[str]) -> None:
        """And the folders that this empties: one may be taken for a class."""
        if names:
            self.host.run("remove files", 'cd "$1"\nxargs -0 rm -f --', self.path, stdin=_joined(names))
        if folders := {name.rpartition("/")[0] for name in names} - {""}:
            self.host.call('cd "$1" && xargs -0 rmdir -p -- 2>/dev/null', self.path, stdin=_joined(folders))

    def send(self, files: Mapping[str, Path], description: str) -> None:
        if not files:
            return
        total = sum(path.stat().st_size for path in files.values())
        with progress.task(f"{description}: {len(files):,} files, {progress.size(total)}", total) as advance:
            self.host.run("make its folder", 'umask 077\nmkdir -p "$1"', self.path)
            by_root: dict[Path, list[str]] = {}
            for name, path in files.items():
                if str(path).endswith(f"/{name}"):
                    by_root.setdefault(Path(str(path).removesuffix(name)), []).append(name)
            sent = {
                name for root, names in by_root.items() if self._rsync(names, f"{root}/", advance) for name in names
            }
            if not (rest := {name: path for name, path in files.items() if name not in sent}):
                return
            with self.host.start('cd "$1" && tar -x --no-same-owner -f -', self.path, stdin=subprocess.PIPE) as tar:
                assert tar.stdin
                feed(tar.stdin, _tar_of(rest, advance)).join()
            if tar.returncode:
                raise MachineError(
                    f"{self.host.name} could not take the files; its reason is above.", "mend that, and run this again."
                )

    def fetch(self, sizes: Mapping[str, int], to: Path) -> None:
        """Checks each file's hash. What an earlier try has left in `to` is used."""
        script, total = 'cd "$1"\nxargs -0 sha256sum -z --', sum(sizes.values())
        listed = os.fsdecode(self.host.run("read the result", script, self.path, stdin=_joined(sizes)))
        hashes = {row[68:]: row[:64] for row in listed.split("\0")[:-1]}

        def missing() -> list[str]:
            return [name for name in sizes if not (to / name).is_file() or sha256_file(to / name) != hashes[name]]

        with progress.task(f"download the result: {len(sizes):,} files, {progress.size(total)}", total) as advance:
            if (names := missing()) and not self._rsync(names, f"{to}/", advance, is_download=True):
                script = 'cd "$1" && tar -c -h --hard-dereference --null --verbatim-files-from -T - -f -'
                with self.host.start(script, self.path, stdin=subprocess.PIPE) as tar:
                    assert tar.stdin and tar.stdout
                    feed(tar.stdin, [_joined(names)])
                    with suppress(tarfile.TarError), tarfile.open(fileobj=tar.stdout, mode="r|") as archive:
                        for member in (each for each in archive if each.isfile() and each.name[2:] in sizes):
                            archive.extract(member, to, filter="data")
                            advance(member.size)
            if names and (damaged := missing()):
                if len({_folded(name) for name in sizes}) < len(sizes):
                    cause = f"{damaged[0]} and another file of the result differ only in case, which this disk ignores."
                    raise InputError(cause, f"rename one of them in {self.path}, and run the same command again.")
                raise BuilderError(
                    f"{damaged[0]} arrived damaged, or is still being written.", "run the same command again."
                )

    def _rsync(
        self, names: Sequence[str], local: str, advance: Callable[[int], None], *, is_download: bool = False
    ) -> bool:
        """Whether it has done it. It sends only the changes, and goes on within a file. Some versions cannot."""
        if not self.has_rsync or not shutil.which("rsync"):
            return False
        # rsync splits this option at spaces, and knows only plain quotes.
        shell = " ".join("'" + word.replace("'", "''") + "'" for word in [*self.host.ssh, "--", self.host.name])
        options = ["-Lt", "--perms", "--ignore-times", "--partial", "--no-implied-dirs", "--out-format=%l"]
        options += ["--from0", "--files-from=-"]
        # The destination is in --rsh already, so the name of the host becomes a harmless first word.
        options += [f"--rsh={shell}", f"--rsync-path=&& cd {shlex.quote(self.path)} && rsync"]
        places = ["true:.", local] if is_download else [local, "true:."]
        with self.host.process(["rsync", *options, *places], subprocess.PIPE, subprocess.DEVNULL) as rsync:
            assert rsync.stdin and rsync.stdout
            feed(rsync.stdin, [_joined(names)])
            for line in filter(bytes.isdigit, map(bytes.strip, rsync.stdout)):
                advance(int(line))
        if rsync.returncode in _RSYNC_CUT_OFF and not self.host.is_connected():
            raise ConnectionLostError(self.host)
        return not rsync.returncode


def _joined(names: Iterable[str]) -> bytes:
    """Without `./`, rsync takes `#a` for a comment, and sha256sum `-` for its input."""
    return b"".join(os.fsencode(f"./{name}\0") for name in names)


def _folded(name: str) -> str:
    """As macOS compares names."""
    return unicodedata.normalize("NFC", name).casefold()


def _tar_of(files: Mapping[str, Path], advance: Callable[[int], None]) -> Iterator[bytes]:
    for name, path in files.items():
        with path.open("rb") as file:
            status, header = os.fstat(file.fileno()), tarfile.TarInfo(name)
            header.size, header.mtime, header.mode = status.st_size, int(status.st_mtime), status.st_mode & 0o777
            yield header.tobuf(tarfile.GNU_FORMAT)
            for done in range(0, header.size, _CHUNK_BYTES):
                yield (chunk := file.read(size := min(_CHUNK_BYTES, header.size - done)).ljust(size, b"\0"))
                advance(len(chunk))
        yield bytes(-header.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


class _Known(NamedTuple):
    here: Signature | None = None
    there: Signature | None = None
    """None while it is being sent."""
    origin: Literal["sent", "home", "aside", "home, then aside"] = "sent"
    """A result has come `home` to its own place, or `aside` into results-N."""


class Workspace:
    """The current folder and its copy. It remembers each file as it was when the two were last alike."""

    def __init__(self, root: Path, there: Folder, record: Path) -> None:
        self.root, self.there, self.record = root, there, record
        self._known: dict[str, _Known] = {}
        self._listed: dict[str, Signature] = {}

    @contextmanager
    def held(self) -> Iterator[None]:
        """For all that follows: `run` in one terminal and `runs stop` in another would both pull."""
        lock = FileLock(self.record.with_suffix(".lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            progress.note("waiting for another torchkiln command of this folder")
            lock.acquire()
        try:
            with suppress(OSError, ValueError):
                for name, (here, there, origin) in json.loads(self.record.read_text()).items():
                    self._known[name] = _Known(here and tuple(here), there and tuple(there), origin)
            yield
        finally:
            lock.release()

    def edited(self, files: Mapping[str, Path]) -> list[str]:
        """Since they were sent."""
        return [name for name, path in files.items() if self._known.get(name, _Known()).here != signature(path)]

    def changed(self, files: Mapping[str, Path], *, has_newer_results: bool = False) -> dict[str, Path]:
        """Those that the machine lacks, or that have been edited here. What a run has changed there stays."""
        self._listed, changed = self.there.listing(), {}
        for name, path in files.items():
            here, there, known = signature(path), self._listed.get(name), self._known.get(name, _Known())
            if known == _Known():  # an upload that was cut off has given each whole file its time
                is_there = bool(there and here and (there[0], there[1] // 10**9) == (here[0], here[1] // 10**9))
            else:
                is_outdated = has_newer_results and known.origin != "sent"
                is_there = bool(known.there and known.here == here and (there or is_outdated))
            if not is_there:
                changed[name] = path
        return changed

    def push(self, files: Mapping[str, Path], changed: Mapping[str, Path], datasets: Collection[str] = ()) -> None:
        before, folded = {name: signature(path) for name, path in files.items()}, set(map(_folded, files))
        stale = [name for name in self._known if name not in files and self._is_stale(name, folded, tuple(datasets))]
        self.there.remove([name for name in stale if name in self._listed])
        for name in stale:
            del self._known[name]
        self._known |= {name: self._known.get(name, _Known())._replace(there=None) for name in changed}
        self._save()
        outside = {name.removeprefix(f"{OUTSIDE}/"): path for name, path in changed.items() if name.startswith(OUTSIDE)}
        self.there.send({name: path for name, path in changed.items() if not name.startswith(OUTSIDE)}, "upload")
        replace(self.there, path=f"{self.there.path}/{OUTSIDE}").send(outside, "upload from other folders")
        listed = self.there.listing() if changed else self._listed
        for name in files:
            if (known := self._known.get(name, _Known())).there:
                continue
            if name not in listed or listed[name][0] != (before[name] or (0, 0))[0]:
                raise InputError(f"{files[name]} could not be read, or changed while it was sent.", "run this again.")
            origin = known.origin if known.here == before[name] else "sent"
            self._known[name] = _Known(before[name], listed[name], origin)
        self._save()

    def _is_stale(self, name: str, folded: Collection[str], datasets: tuple[str, ...]) -> bool:
        """A file that was sent earlier, and has since been deleted, renamed or edited here. Data may be a result."""
        here, there, origin = self._known[name]
        if not there:
            return True
        source = self.root / name.removeprefix(OUTSIDE)
        is_input = origin == "sent" or (origin == "home" and name.startswith(datasets))
        is_untouched = self._listed.get(name, there) == there
        return is_input and is_untouched and (signature(source) != here or _folded(name) in folded)

    def pull(self, *, restores: bool = False) -> Path | None:
        """Brings home what was written there, and if it `restores`, what was deleted here. Returns where to."""
        listed = {name: each for name, each in self.there.listing().items() if not _STAYS_THERE.search(name)}
        if name := next((name for name in listed if name.startswith("/") or ".." in PurePosixPath(name).parts), None):
            raise MachineError(f"{self.there.host.name} lists {name!r}, which is outside its folder.", "do not use it.")
        runs = {str(PurePosixPath(name).parent) for name in listed if name.rpartition("/")[2] in RUN_FOLDER_FILES}
        known = self._known.copy()
        names = {name for name in listed if name not in known or known[name].there not in (None, listed[name])}
        touched = {_result_of(name, runs) for name in names}
        results = [name for name in known if known[name].origin != "sent" or _result_of(name, runs) in runs]
        rest = {name for name in results if _result_of(name, runs) in touched}
        for name in listed.keys() & (results if restores else rest):
            if name in rest if "aside" in known[name].origin else not os.path.lexists(self.root / name):
                names.add(name)
        if not names:
            return None
        incoming, to = self.root / STATE / self.record.stem, self.root
        self._fetch({name: listed[name][0] for name in sorted(names)}, incoming)
        same = {name for name in names if self._is_taken(name) and _are_equal(self.root / name, incoming / name)}
        if taken := min(filter(self._is_taken, names - same), default=None):
            # All of it, so that the result is whole in one place.
            self._fetch({name: listed[name][0] for name in listed.keys() & rest - names}, incoming)
            to = next(path for number in count(1) if not os.path.lexists(path := self.root / f"results-{number}"))
            write_text(to / RESULTS_MARK, "")
            names |= listed.keys() & rest
            progress.warn(f"the result would replace your {taken}, so it goes to {to.name}/.")
        try:
            for name in names:
                self._place(name, listed[name], incoming, to, is_same=name in same)
            # Such as the checkpoints that newer ones have replaced. Another run may be gone there to make room.
            for name in rest - listed.keys() if to == self.root else ():
                if _result_of(name, runs) in runs and not self._is_taken(name):
                    del self._known[name]
                    (self.root / name).unlink(missing_ok=True)
                    with suppress(OSError):
                        os.removedirs((self.root / name).parent)
        finally:
            self._save()
        shutil.rmtree(incoming)
        if os.listdir(incoming.parent) == [".gitignore"]:  # noqa: PTH208
            shutil.rmtree(incoming.parent)
        if beside := min((name for name in names if name.startswith(OUTSIDE)), default=None):
            progress.warn(f"what the run wrote into another folder is in {to / OUTSIDE}, such as {Path(beside).name}.")
        os.sync()  # before the machine is told that it may power off
        return to

    def _fetch(self, sizes: Mapping[str, int], incoming: Path) -> None:
        if sizes:
            incoming.mkdir(parents=True, exist_ok=True)
            write_text(incoming.parent / ".gitignore", "*\n")
            needed = sum(size - (signature(incoming / name) or (0, 0))[0] for name, size in sizes.items())
            require_space({self.root: needed}, "the result", "free some space, and run the same command again.")
            self.there.fetch(sizes, incoming)

    def _place(self, name: str, there: Signature, incoming: Path, to: Path, *, is_same: bool) -> None:
        if to == self.root and is_same:
            self._known[name] = _Known(signature(to / name), there, "sent")
            return
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(incoming / name, to / name)
        if to == self.root:
            self._known[name] = _Known(signature(to / name), there, "home")
        else:
            here, _, origin = self._known.get(name, _Known())
            self._known[name] = _Known(here, there, "home, then aside" if "home" in origin else "aside")

    def _is_taken(self, name: str) -> bool:
        """Whether writing it would replace something of the user's."""
        path, known = self.root / name, self._known.get(name, _Known())
        if not os.path.lexists(path):
            return any(os.path.lexists(each) and not each.is_dir() for each in path.parents)
        return not ("home" in known.origin and known.here == signature(path))

    def _save(self) -> None:
        write_text(self.record, json.dumps(self._known))


def _result_of(name: str, runs: Collection[str]) -> str:
    """The folder whose files belong together: its run's, or else the one at the top."""
    while (above := name.rpartition("/")[0]) and name not in runs:
        name = above
    return name


def _are_equal(one: Path, other: Path) -> bool:
    return one.is_file() and filecmp.cmp(one, other, shallow=False)
