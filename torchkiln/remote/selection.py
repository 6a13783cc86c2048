"""Which files go to the machine: the folder without what git ignores, and what the command names."""

import glob
import json
import mimetypes
import os
import re
import subprocess
import tempfile
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import yaml

from torchkiln import progress
from torchkiln.credentials import CREDENTIAL_PATH, holds_credentials
from torchkiln.errors import InputError

STATE = ".torchkiln"
"""In the project's folder on the machine: the job. Here: files on their way home."""
OUTSIDE = f"{STATE}/data"
"""On the machine, what is from another folder has its whole path below this one."""
RESULTS_MARK = ".torchkiln-results"
RUN_FOLDER_FILES = (".kiln-files.json", "kiln-command.json")

_STAYS_HERE = re.compile(rf"{CREDENTIAL_PATH.pattern}|(^|/)(\.(git|docker|torchkiln|venv|DS_Store)|__pycache__)(/|$)")
_MAY_HOLD_CREDENTIALS = re.compile(r"(^|/)(\.env\.|\.docker/)|\.pem$")
_DATA = re.compile(r"data|train|val|test|image|input")
_OTHER_INPUT = re.compile(r"model|config|task|prices|template|weights|checkpoint|ckpt|resume")
_OUTPUT = re.compile(r"(^|[-_.])(out|outdir|output|save|logs?|logging|cache|tmp)($|[-_.])")
_OUT_FLAGS = ("--out", "--output-dir", "--output_dir", "KILN_OUT")
_TRAIN, _HELD_OUT = "train(?:ing|val)?|训练", "test(ing)?|holdout|heldout|val(id|idation)?|dev|eval|测试|验证"
_MIXING = re.compile(r"#(limit|weight)=.*")
_LARGEST_CONFIG = 2**16


class Selection:
    def __init__(
        self, root: Path, command: Sequence[str], variables: Mapping[str, str], private: Collection[Path] = ()
    ) -> None:
        """`private` are files that never go, such as those of --env-file."""
        if Path.home().resolve().is_relative_to(root):
            raise InputError(f"--host sends the current folder, and {root} holds all your files.", "cd to a project.")
        self._root, self._flags = root, {word.partition("=")[0] for word in command}
        self._found = {name: root / name for name in _without_results(root, _not_ignored(root))}
        self._named: set[Path] = set()
        self.datasets: set[str] = set()
        """The folders that the command names as its data."""
        self.command = [command[0] if command[0] == "train" else self._argument("", command[0])]
        """With the machine's paths, as `variables` is."""
        for before, word in pairwise(command):
            flag = match[0] if (match := re.match(r"[\w.+-]+=", word)) else ""
            name = flag[:-1] or (before if re.fullmatch(r"-[\w.-]+", before) else "")
            self.command.append(flag + self._argument(name, word.removeprefix(flag)))
        self.variables = {
            name: self._argument(name, value) if name.startswith("KILN_") else value
            for name, value in variables.items()
        }
        hidden = {_identity(path) for path in private}
        self.files = {
            name: path
            for name, path in self._found.items()
            if path.is_file()
            and _identity(path) not in hidden
            and not (path.is_symlink() and _STAYS_HERE.search(os.path.relpath(path.resolve(), root)))
        }
        """By their names on the machine."""
        self._hold_back_credentials()

    def _hold_back_credentials(self) -> None:
        """Such a file may be something else, so it goes if the command names it."""
        unnamed = ((name, path) for name, path in self.files.items() if path not in self._named)
        if held := sorted(name for name, path in unnamed if _is_private(name, _small_text(path))):
            progress.note(f"not sent, as credentials: {progress.first_few(held)}. To send one, name it in the command.")
        for name in held:
            del self.files[name]

    def _argument(self, flag: str, word: str) -> str:
        """Adds what it names, though git ignores that. Returns the word for the machine."""
        text = _MIXING.sub("", word)
        if not text:
            return word
        path = self._absolute(text)
        is_inside = path.is_relative_to(self._root)
        if flag in _OUT_FLAGS and not is_inside:
            fix = "give a folder below the current one, such as runs/first."
            raise InputError(f"{text} is outside the current folder, so its result could not come home.", fix)
        sources = _existing(path) if not self._root.is_relative_to(path) or (is_inside and flag == "--data") else []
        if not is_inside and not (sources and _is_input(flag, text)):
            return word
        for source in sources:
            self._named.add(source)
            self._add(source, flag)
            self._add_from_config(source)
        is_plain = is_inside and not text.startswith(("/", "~")) and ".." not in Path(text).parts
        return word if is_plain else self._name_of(path) + "/" * text.endswith("/") + word.removeprefix(text)

    def _absolute(self, text: str) -> Path:
        """A link keeps its name, unless it leads to the folder, as macOS's /tmp may."""
        path = Path(os.path.normpath(self._root / os.path.expanduser(text)))  # noqa: PTH111
        if not path.is_relative_to(self._root):
            for parent in (path, *path.parents):
                if Path(os.path.realpath(parent)) == self._root:
                    return self._root / path.relative_to(parent)
        return path

    def _name_of(self, path: Path) -> str:
        return str(path.relative_to(self._root)) if path.is_relative_to(self._root) else f"{OUTSIDE}{path}"

    def _add(self, source: Path, flag: str) -> None:
        if _DATA.search(flag.lower()) and not _OUTPUT.search(flag.lower()):
            self.datasets.add(f"{self._name_of(source)}/")
        for top in (source, *_read_with(source, flag)):
            if not _STAYS_HERE.search(os.path.relpath(top, self._root)):
                self._found |= {self._name_of(top / name): top / name for name in _files_below(top)}

    def _add_from_config(self, config: Path) -> None:
        for key, text in _values_in(_read_config(config)):
            path = self._absolute(text := _MIXING.sub("", text))
            if self._root.is_relative_to(path) or not (sources := _existing(path)):
                continue
            if path.is_relative_to(self._root) and not text.startswith(("/", "~")):
                for source in (each for each in sources if not _OUTPUT.search(key.lower())):
                    self._add(source, key)
            elif _is_input(key, text) and f"--{key}" not in self._flags:
                progress.warn(
                    f"{config.name} has {text}, which is a path on this computer. To have it sent, name it in the "
                    "command, or link to it from this folder."
                )


def without_credentials(git_state: bytes) -> bytes:
    """The names stay, by which the run records that its diff is not whole."""
    parts = []
    for part in re.split(rb"(?m)^(?=diff --git )", git_state):
        head, end, body = part.partition(b"\n")
        names = re.split(r'"? "?(?=[ab]/)', os.fsdecode(head).removesuffix('"'))[1:]
        parts.append(head + end if any(_is_private(name, body) for name in names) else part)
    return b"".join(parts)


def _is_private(name: str, content: bytes) -> bool:
    """More names count than for an image, since a large file is not read, and a diff shows only a part."""
    return holds_credentials(name, content) or bool(_MAY_HOLD_CREDENTIALS.search(name))


def _small_text(path: Path) -> bytes:
    """Empty for what cannot be a key file, since reading a whole dataset would delay each run."""
    is_media = mimetypes.types_map.get(path.suffix.lower(), "").startswith(("image", "audio", "video"))
    with suppress(OSError):  # the upload says why
        if not is_media and path.stat().st_size < _LARGEST_CONFIG:
            return path.read_bytes()
    return b""


def _is_input(flag: str, text: str) -> bool:
    """An absolute path may be meant as the machine's, as /tmp is."""
    is_likely = _DATA.search(flag := flag.lower()) or (_OTHER_INPUT.search(flag) and not re.fullmatch(r"/\w+/?", text))
    return bool(is_likely or text.startswith("../")) and not _OUTPUT.search(flag)


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return (status := path.stat()).st_dev, status.st_ino
    return None


def _existing(path: Path) -> list[Path]:
    """Its name may be a pattern, as for shards."""
    if os.path.exists(path):  # noqa: PTH110  (Path's raises for a long word)
        return [path]
    is_pattern = re.fullmatch(r".*[*?].*\.\w+", path.name)
    return list(map(Path, glob.glob(f"{glob.escape(str(path.parent))}/{path.name}"))) if is_pattern else []  # noqa: PTH207


def _read_with(source: Path, flag: str) -> list[Path]:
    """What `train` finds by itself: test.csv beside train.csv, and the images beside metadata.csv."""
    if flag.lower().endswith("data") and re.fullmatch(r"metadata\.(csv|jsonl|parquet)", source.name):
        return [source.parent]
    has_splits = flag.lower().endswith("data" if source.is_file() else "images")
    if not has_splits or len(parts := re.split(_TRAIN, source.name, maxsplit=1, flags=re.IGNORECASE)) < 2:
        return []
    other = re.compile(f"({_HELD_OUT})".join(map(re.escape, parts)), re.IGNORECASE)
    return [path for path in source.parent.iterdir() if other.fullmatch(path.name)]


def _read_config(path: Path) -> object:
    readers = {".yaml": yaml.safe_load, ".yml": yaml.safe_load, ".toml": tomllib.loads, ".json": json.loads}
    with suppress(OSError, ValueError, yaml.YAMLError):  # the run says what is wrong with it
        if path.suffix in readers and path.stat().st_size < _LARGEST_CONFIG:
            return readers[path.suffix](path.read_text(encoding="utf-8-sig", errors="replace"))  # type: ignore[operator]
    return None


def _values_in(value: object, key: str = "", depth: int = 8) -> Iterator[tuple[str, str]]:
    if isinstance(value, str) and value.isprintable():
        yield key, value
    elif isinstance(value, dict | list) and depth:
        for name, each in value.items() if isinstance(value, dict) else ((key, each) for each in value):
            yield from _values_in(each, str(name), depth - 1)


def _without_results(root: Path, names: Sequence[str]) -> list[str]:
    results = set()
    for folder, _, name in (each.rpartition("/") for each in names):
        is_study = name == "study.json" and (root / folder / "study.db").exists()
        if is_study or name in (*RUN_FOLDER_FILES, RESULTS_MARK):
            results.add(f"{folder}/")
    prefixes = tuple(results)
    return [name for name in names if not name.startswith(prefixes)]


def _not_ignored(root: Path) -> list[str]:
    listed = _git_files(root)
    if not listed and (root / ".gitignore").exists():  # no repository, as in a downloaded zip
        with tempfile.TemporaryDirectory() as empty, suppress(OSError):
            subprocess.run(["git", "init", "--quiet", "--bare", empty], capture_output=True, check=False)
            listed = _git_files(root, f"--git-dir={empty}", "--work-tree=.")
    if not listed:
        return list(_files_below(root))
    found: list[str] = []
    for name in (name.removesuffix("/") for name in listed if not _STAYS_HERE.search(name)):
        if (root / name).is_dir():  # another repository, or a link
            is_repository = (root / name / ".git").exists() and not _is_astray(root / name)
            found += (f"{name}/{each}" for each in (_not_ignored if is_repository else _files_below)(root / name))
        else:
            found.append(name)
    return found


def _git_files(root: Path, *options: str) -> list[str]:
    command = ["git", *options, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        return os.fsdecode(subprocess.check_output(command, cwd=root, stderr=subprocess.DEVNULL)).split("\0")[:-1]
    except (OSError, subprocess.CalledProcessError):
        return []


def _files_below(top: Path) -> Iterator[str]:
    """Through links, since a dataset is often one. A file's own name is `.`."""
    if not top.is_dir():
        yield "."
    for parent, folders, names in os.walk(top, followlinks=True):
        if {"pyvenv.cfg", "conda-meta"} & {*names, *folders} or _is_astray(Path(parent)):
            folders.clear()
            continue
        folders[:] = [name for name in folders if not _STAYS_HERE.search(name)]
        below = os.path.relpath(parent, top)
        yield from (os.path.normpath(f"{below}/{name}") for name in names if not _STAYS_HERE.search(name))


def _is_astray(link: Path) -> bool:
    """Whether it is a link that leads back up, or to credentials."""
    if not link.is_symlink():
        return False
    target = link.resolve()
    return bool(_STAYS_HERE.search(target.name)) or any(each.resolve().is_relative_to(target) for each in link.parents)
