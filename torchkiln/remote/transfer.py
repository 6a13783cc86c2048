"""The project's files: what goes to the machine, and how the result comes home whole, over nothing of the user's."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath

from torchkiln import progress
from torchkiln.errors import BuilderError, InputError, MachineError
from torchkiln.files import require_space, sha256_file, sha256_json, write_text
from torchkiln.remote.ssh import SSH_FAILED, ConnectionLostError, Host, feed

STATE = ".torchkiln"
"""In the project's folder on the machine: the job, and data from outside the folder. Here: files on their way home."""
_STAYS_HERE = re.compile(
    r"(^|/)(\.env(\.[^/]*|rc)?|[._]netrc|\.(git|git-credentials|pypirc|npmrc|aws|ssh|kube|docker|gnupg|torchkiln|venv)"
    r"|id_(rsa|ecdsa|ed25519)|__pycache__|\.DS_Store)(/|$)"
)
"""Credentials, and what is of no use on another machine."""
_STAYS_THERE = re.compile(
    r"(^|/)(\.git|\.torchkiln|__pycache__|compile-cache|\.sync|\.lock|\.kiln-(job|reserve)|\.[^/]*\.kiln-kept)(/|$)"
)
_RUN_FOLDER_FILES = (".kiln-files.json", "kiln-command.json", "study.json")
_DATA_FLAGS = ("--data", "--val", "--test", "--images", "--model", "--config", "--task", "--prices", "--chat-template")
_CONFIG_SUFFIXES, _LARGEST_CONFIG = (".yaml", ".yml", ".toml", ".json"), 2**16
_CHUNK_BYTES = 2**20

Signature = tuple[int, int]
"""A file's size, and its time in nanoseconds."""


def signature(path: Path) -> Signature | None:
    try:
        return (status := path.stat()).st_size, status.st_mtime_ns
    except OSError:
        return None


def files_to_send(root: Path, command: Sequence[str]) -> tuple[dict[str, Path], list[str]]:
    """By their names on the machine; and the command, with those names for train's data from outside the folder."""
    listed = _not_ignored(root)
    runs = tuple(f"{Path(name).parent}/" for name in listed if name.rpartition("/")[2] in _RUN_FOLDER_FILES)
    files = {name: root / name for name in listed if not name.startswith(runs)}
    words, texts = list(command), list(command)
    for at, word in enumerate(command):
        flag, text = word.split("=", 1) if re.match(r"[\w.+-]+=", word) else (command[at - 1], word)
        text = re.sub(r"#(limit|weight)=.*", "", text)
        if not text or not os.path.exists(path := os.path.expanduser(text)):  # noqa: PTH110, PTH111
            continue
        if flag in ("--out", "--output-dir", "--output_dir") or (name := _inside(root, path)) == ".":
            continue
        if name is None and flag in _DATA_FLAGS and command[0] == "train":
            source = Path(os.path.abspath(path))  # noqa: PTH100  (a link keeps its name)
            name = f"{STATE}/data/{sha256_json(str(source))[:8]}/{source.name}"
            files |= {f"{name}/{each}".removesuffix("/."): source / each for each in _files_below(source)}
        if name is not None:
            words[at] = word.replace(text, name, 1) if os.path.isabs(path) or ".." in text else word  # noqa: PTH117
        if path.endswith(_CONFIG_SUFFIXES) and os.path.getsize(path) < _LARGEST_CONFIG:  # noqa: PTH202
            texts += re.findall(r"[\w./-]+", Path(path).read_text(errors="replace"))
    # What the command or its config names goes too, though git ignores it.
    for text in (re.sub(r"^[\w.+-]+=|#(limit|weight)=.*", "", word) for word in (*words, *texts[len(words) :])):
        is_named = text and os.path.exists(text) and (name := _inside(root, text)) not in (None, ".")  # noqa: PTH110
        if is_named and not _STAYS_HERE.search(str(name)) and not _is_foreign_result(text, words):
            files |= {
                f"{name}/{each}".removesuffix("/."): root / str(name) / each for each in _files_below(root / str(name))
            }
    return {name: path for name, path in files.items() if path.is_file()}, words


def _is_foreign_result(text: str, words: Sequence[str]) -> bool:
    """A folder of runs, such as the `runs` in a config."""
    return text not in " ".join(words) and any(next(Path(text).glob(f"*/{name}"), None) for name in _RUN_FOLDER_FILES)


def _inside(root: Path, path: str) -> str | None:
    relative = os.path.relpath(path, root)
    return None if relative.split("/")[0] == ".." else relative


def _not_ignored(root: Path) -> list[str]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        listed = os.fsdecode(subprocess.check_output(command, cwd=root, stderr=subprocess.DEVNULL)).split("\0")[:-1]
    except (OSError, subprocess.CalledProcessError):
        listed = []
    if not listed:
        return list(_files_below(root))
    found: list[str] = []
    for name in (name.removesuffix("/") for name in listed if not _STAYS_HERE.search(name)):
        is_repository = (root / name / ".git").exists()
        if is_repository or (root / name).is_dir():  # or a link to a folder
            found += (f"{name}/{each}" for each in (_not_ignored if is_repository else _files_below)(root / name))
        else:
            found.append(name)
    return found


def _files_below(top: Path) -> Iterator[str]:
    """Through links, since a dataset is often one. A file's own name is `.`."""
    if not top.is_dir():
        yield "."
    seen = set[str]()
    for parent, folders, names in os.walk(top, followlinks=True):
        if (real := os.path.realpath(parent)) in seen or {"pyvenv.cfg", "conda-meta"} & {*names, *folders}:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = [name for name in folders if not _STAYS_HERE.search(name)]
        below = os.path.relpath(parent, top)
        yield from (os.path.normpath(f"{below}/{name}") for name in names if not _STAYS_HERE.search(name))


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
        if names:
            self.host.run("remove files", 'cd "$1"\nxargs -0 rm -f --', self.path, stdin=_joined(names))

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
        hashes = {row[66:]: row[:64] for row in listed.split("\0")[:-1]}

        def missing() -> list[str]:
            return [name for name in sizes if not (to / name).is_file() or sha256_file(to / name) != hashes[name]]

        with progress.task(f"download the result: {len(sizes):,} files, {progress.size(total)}", total) as advance:
            if (names := missing()) and not self._rsync(names, f"{to}/", advance, is_download=True):
                script = 'cd "$1" && tar -c -h --hard-dereference --null --verbatim-files-from -T - -f -'
                with self.host.start(script, self.path, stdin=subprocess.PIPE) as tar:
                    assert tar.stdin and tar.stdout
                    feed(tar.stdin, [_joined(names)])
                    with suppress(tarfile.TarError), tarfile.open(fileobj=tar.stdout, mode="r|") as archive:
                        for member in (each for each in archive if each.isfile() and each.name in sizes):
                            archive.extract(member, to, filter="data")
                            advance(member.size)
            if names and (damaged := missing()):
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
        options = ["-Lt", "--perms", "--ignore-times", "--partial", "--from0", "--files-from=-", "--out-format=%l"]
        # The destination is in --rsh already, so the name of the host becomes a harmless first word.
        options += [f"--rsh={shell}", f"--rsync-path=&& cd {shlex.quote(self.path)} && rsync"]
        places = ["true:.", local] if is_download else [local, "true:."]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(["rsync", *options, *places], **pipes) as rsync:  # type: ignore[call-overload]
            feed(rsync.stdin, [_joined(names)])
            for line in filter(bytes.isdigit, map(bytes.strip, rsync.stdout)):
                advance(int(line))
        if rsync.returncode == SSH_FAILED:
            raise ConnectionLostError(self.host)
        return not rsync.returncode


def _joined(names: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(name) + b"\0" for name in names)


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


class Workspace:
    """The current folder and its copy. It remembers each file as it was when the two were last alike."""

    def __init__(self, root: Path, there: Folder, record: Path) -> None:
        self.root, self.there, self._record = root, there, record
        self._known: dict[str, tuple[Signature | None, Signature, bool]] = {}
        """By name: the file here, the file there, and whether it came from there."""
        with suppress(OSError, ValueError):
            for name, (here, remote, is_result) in json.loads(record.read_text()).items():
                self._known[name] = (here and tuple(here), tuple(remote), is_result)

    def changed(self, files: Mapping[str, Path]) -> dict[str, Path]:
        """Those that the machine lacks, or that have been edited here. What a run has changed there stays."""
        self._listed, changed = self.there.listing(), {}
        for name, path in files.items():
            here, there = signature(path), self._listed.get(name)
            if name in self._known:
                is_there = there and self._known[name][0] == here
            else:  # an upload that was cut off has given each whole file its time
                is_there = there and here and (there[0], there[1] // 10**9) == (here[0], here[1] // 10**9)
            if not is_there:
                changed[name] = path
        return changed

    def push(self, files: Mapping[str, Path], changed: Mapping[str, Path]) -> None:
        before = {name: signature(path) for name, path in files.items()}
        deleted = [
            name
            for name, (_, there, is_result) in self._known.items()
            if not (is_result or name in files or name.startswith(STATE) or (self.root / name).exists())
            and self._listed.get(name) == there
        ]
        self.there.remove(deleted)
        self.there.send(changed, "upload")
        listed = self.there.listing() if changed else self._listed
        for name in (name for name in files if name in changed or name not in self._known):
            if name not in listed or listed[name][0] != (before[name] or (0, 0))[0]:
                raise InputError(f"{files[name]} could not be read, or changed while it was sent.", "run this again.")
            is_result = name in self._known and self._known[name][2] and self._known[name][0] == before[name]
            self._known[name] = (before[name], listed[name], is_result)
        for name in deleted:
            del self._known[name]
        self._save()

    def pull(self) -> Path | None:
        """Brings home all that was written there. Returns where to, if there was anything."""
        listed = {name: each for name, each in self.there.listing().items() if not _STAYS_THERE.search(name)}
        if name := next((name for name in listed if name.startswith("/") or ".." in PurePosixPath(name).parts), None):
            raise MachineError(f"{self.there.host.name} lists {name!r}, which is outside its folder.", "do not use it.")
        new = {name: each for name, each in listed.items() if not self._is_home(name, each)}
        if not new:
            return None
        incoming = self.root / STATE / self._record.stem
        incoming.mkdir(parents=True, exist_ok=True)
        write_text(incoming.parent / ".gitignore", "*\n")
        to = self.root
        if taken := next((name for name in new if self._is_taken(name)), None):
            # All of it, so that the result is whole in one place.
            to = next(path for number in count(1) if not os.path.lexists(path := self.root / f"results-{number}"))
            new |= {name: each for name, each in listed.items() if self._known.get(name, (0, 0, False))[2]}
            progress.warn(f"{taken} here is not a file that a run brought home, so the result goes to {to.name}/.")
        needed = sum(size - (signature(incoming / name) or (0, 0))[0] for name, (size, _) in new.items())
        require_space({self.root: needed}, "the result", "free some space, and run the same command again.")
        self.there.fetch({name: size for name, (size, _) in new.items()}, incoming)
        try:
            for name, there in new.items():
                (to / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(incoming / name, to / name)
                if to == self.root:
                    self._known[name] = (signature(to / name), there, True)
                else:
                    self._known[name] = (signature(self.root / name), there, False)
            # Such as the checkpoints that newer ones have replaced.
            for name in [name for name in self._known if name not in listed and to == self.root]:
                if not self._is_taken(name) and self._known.pop(name)[2]:
                    (self.root / name).unlink(missing_ok=True)
                    with suppress(OSError):
                        (self.root / name).parent.rmdir()
        finally:
            self._save()
        shutil.rmtree(incoming.parent)
        os.sync()  # before the machine is told that it may power off
        return to

    def _is_home(self, name: str, there: Signature) -> bool:
        here, known_there, is_result = self._known.get(name, (None, None, False))
        return there == known_there and not (is_result and here and not (self.root / name).exists())

    def _is_taken(self, name: str) -> bool:
        """Whether writing it would replace something of the user's."""
        path = self.root / name
        if not os.path.lexists(path):
            return any(os.path.lexists(each) and not each.is_dir() for each in path.parents)
        here, _, is_result = self._known.get(name, (None, None, False))
        return not (is_result and here == signature(path))

    def _save(self) -> None:
        write_text(self._record, json.dumps(self._known))
