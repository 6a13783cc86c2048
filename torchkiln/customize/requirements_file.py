"""Reading a requirements file as pip does."""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from torchkiln import progress
from torchkiln.errors import InputError
from torchkiln.files import UNDECODABLE, read_text

_SHORT = {"-r": "--requirement", "-c": "--constraint", "-i": "--index-url", "-f": "--find-links", "-e": "--editable"}
_CONFIG_SETTING = r" (?:-C ?|--config-settings?[= ])((?:[^\s'\"]|'[^']*'|\"[^\"]*\")+)"
NO_IMPORT = "torchkiln: no-import"
BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
# Ignored: these change how pip works, not what it installs.
_IGNORED_OPTIONS = ("--no-build-isolation", "--require-hashes", "--use-feature")


@dataclass(frozen=True)
class RequirementLine:
    location: str
    requirement: Requirement
    hashes: frozenset[str] = frozenset()
    config_settings: tuple[str, ...] = ()
    """For its build backend, as KEY=VALUE."""
    imports: bool = True

    @property
    def name(self) -> str:
        return canonicalize_name(self.requirement.name)


@dataclass(frozen=True)
class UrlRequirement:
    """A repository, an archive, a wheel or a local project, given by its URL."""

    location: str
    address: str
    extras: str = ""
    marker: str = ""
    hashes: tuple[str, ...] = ()
    config_settings: tuple[str, ...] = ()
    imports: bool = True
    name: str = ""
    """If the line gives it."""


@dataclass
class RequirementsFile:
    lines: list[RequirementLine] = field(default_factory=list)
    constraints: list[RequirementLine] = field(default_factory=list)
    direct: list[UrlRequirement] = field(default_factory=list)
    index: str | None = None
    extra_indexes: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)
    trusted_hosts: list[str] = field(default_factory=list)
    prereleases: bool = False
    prefer_binary: bool = False
    only_binary: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    """uv's `override-dependencies`."""
    python: str = ""
    """The versions of Python that the project names, such as `>=3.10`."""
    conda: list[str] = field(default_factory=list)
    """Conda's specs, which become wheels or conda-forge's packages when they are locked."""

    @classmethod
    def read(cls, path: Path) -> "RequirementsFile":
        found = cls()
        found._read(path, found.lines, ())
        return found

    def add(self, text: str, path: Path, *, constrains: bool = False) -> None:
        """Lines in pip's syntax, which a file of another format holds."""
        self._parse_lines(text, path, self.constraints if constrains else self.lines, (), numbered=False)

    def _read(self, path: Path, into: list[RequirementLine], parents: tuple[Path, ...]) -> None:
        if path.resolve() in parents:
            raise InputError(f"{path} includes itself.", "remove one of the -r lines.")
        self._parse_lines(read_text(path), path, into, parents, numbered=True)

    def _parse_lines(
        self, content: str, path: Path, into: list[RequirementLine], parents: tuple[Path, ...], *, numbered: bool
    ) -> None:
        text = ""
        for number, raw in enumerate([*content.split("\n"), ""], 1):
            location = f"{path}:{number}" if numbered else str(path)
            text += re.sub(r"(^|\s)#.*", "", raw).strip()
            if text.endswith("\\"):
                text = text[:-1] + " "
                continue
            text, line = "", " ".join(text.split())
            line = re.sub(r"^(-e ?|--editable[= ])(?=[\w-]+(\[.*\])?$)", "./", line)  # a folder's bare name
            line = re.sub(r"^(-e ?|--editable[= ])(?=[^-\s])", "", line)
            if UNDECODABLE in line:
                raise InputError(f"{location} is not UTF-8.", "save the file as UTF-8.")
            if line.startswith("-"):
                self._option(line, location, path, into, (*parents, path.resolve()))
            elif line:
                self._requirement(line, location, path, into, imports=NO_IMPORT not in raw)

    def _option(
        self, line: str, location: str, path: Path, into: list[RequirementLine], parents: tuple[Path, ...]
    ) -> None:
        try:
            words = shlex.split(line.replace("\\", "/"))
        except ValueError:
            raise InputError(f"{location}: a quote is not closed.", "close it.") from None
        while words:
            option, value = _take_option(words)
            match option:
                case "--requirement" | "--constraint" if value and "://" not in value:
                    self._read(path.parent / value, into if option == "--requirement" else self.constraints, parents)
                case "--index-url" if value:
                    self.index = value
                case "--extra-index-url" if value:
                    self.extra_indexes.append(value)
                case "--find-links" if value:
                    is_url = re.match(r"\w+://|\$\{", value)
                    self.find_links.append(value if is_url else (path.parent / value).resolve().as_uri())
                case "--editable" if value:
                    self._requirement(value, location, path, into)
                case "--trusted-host" if value:
                    self.trusted_hosts.append(value)
                case "--prefer-binary":
                    self.prefer_binary = True
                case "--only-binary":
                    self.only_binary += filter(None, value.split(","))
                case "--no-binary":
                    progress.warn(f"{location}: --no-binary is ignored: a compatible wheel is always used.")
                case "--pre":
                    self.prereleases = True
                case _ if option not in _IGNORED_OPTIONS:
                    raise InputError(
                        f"{location}: cannot use `{line}`.",
                        "the options are -r and -c with a local file, -i, --extra-index-url, -f, -e, --pre, "
                        "--only-binary and --prefer-binary; and after a requirement, --config-settings.",
                    )

    def _requirement(
        self, line: str, location: str, path: Path, into: list[RequirementLine], *, imports: bool = True
    ) -> None:
        words, line = re.findall(_CONFIG_SETTING, line), re.sub(_CONFIG_SETTING, "", line)
        settings = tuple(re.sub(r"(['\"])(.*?)\1", r"\2", word) for word in words)
        if not all("=" in setting for setting in settings) or re.search(r" (-C|--config-settings?)\b", line):
            raise InputError(f"{location}: a config setting has no value.", "write it as --config-settings KEY=VALUE.")
        hashes = frozenset(re.findall(r"--hash[= ]sha256:(\w+)", line))
        # People paste the options of a `pip install` command after its requirement.
        line, *options = re.split(r" (?=--?[a-z])", line)
        for option in options:
            if not option.startswith("--hash"):
                self._option(option, location, path, into, (path.resolve(),))
        named = re.fullmatch(r"[\w.-]+ ?(\[.*?\])? ?@ ?(\S+?)(?: ?; (.*))?", line)
        bare = re.fullmatch(
            r"()(\w[\w+]*://\S+?|[./][^;]*?|[\w-]+/[^;]*?|[^;=<>]*\.(?:whl|tar\.gz|zip))(?: ?; ?(.*))?", line
        )
        if match := named or bare:
            extras, address, marker = (part or "" for part in match.groups())
            extras = extras or "".join(re.findall(r"#egg=[\w.-]+(\[.*?\])", address))
            if "://" not in address and (with_extras := re.fullmatch(r"(.*?)(\[.*\])", address)):
                address, extras = with_extras.groups()
            address = re.sub(r"(#egg=[\w.-]+)\[.*?\]", r"\1", address)
            address = _address(address, location, path.parent, must_exist=not marker)
            imports = imports and not local_folder(address)  # the image does not hold its code
            _check_wheel_name(address, location)
            name = re.split(r"[^\w.-]", line)[0] if named else ""
            _parse(f"name{extras}" + (marker and f"; {marker}"), location)
            self.direct.append(
                UrlRequirement(location, address, extras, marker, tuple(sorted(hashes)), settings, imports, name)
            )
        else:
            into.append(RequirementLine(location, _parse(line, location), hashes, settings, imports))


def _parse(line: str, location: str) -> Requirement:
    try:
        requirement = Requirement(line)
        if requirement.marker:
            requirement.marker.evaluate()
    except (ValueError, KeyError):
        fix = "write one requirement per line, as in `numpy==1.26.4`."
        if re.match(r"[\w.-]+=[\d.]+(=|$)", line):
            fix = "that is conda's syntax. Use pip's, with two equals signs, as `pip list --format=freeze` prints it."
        raise InputError(f"{location}: `{line[:200]}` is not a requirement.", fix) from None
    return requirement


def _check_wheel_name(address: str, location: str) -> None:
    name = unquote(address.partition("#")[0].partition("?")[0].rpartition("/")[2])
    try:
        if name.endswith(".whl"):
            parse_wheel_filename(name)
    except ValueError:
        raise InputError(
            f"{location}: {name} is not a valid wheel file name.", "restore the name that it was built with."
        ) from None


def _take_option(words: list[str]) -> tuple[str, str]:
    word = words.pop(0)
    option, _, value = word.partition("=") if word.startswith("--") else (_SHORT.get(word[:2], word), "", word[2:])
    if not value and words and not words[0].startswith("-"):
        value = words.pop(0)
    return option, value


def _address(address: str, location: str, folder: Path, *, must_exist: bool) -> str:
    if re.match(r"\w[\w+]*://", address) and not address.startswith("file://"):
        return address
    name = unquote(urlsplit(address).path) if address.startswith("file://") else address.replace("\\", "/")
    # pip takes `-e .` from the current folder, which for requirements/dev.txt is one above.
    projects = (each / name for each in (folder, folder.resolve().parent))
    project = next((each for each in projects if any((each / file).is_file() for file in BUILD_FILES)), None)
    if (path := project or folder / name).is_dir() and not project:
        raise InputError(
            f"{location}: {address} is a folder with no pyproject.toml or setup.py.",
            "if it is a submodule, run `git submodule update --init`; or else remove the line.",
        )
    if must_exist and not path.exists():
        raise InputError(
            f"{location}: {address} does not exist.",
            "if `pip freeze` wrote it in a conda environment, use `pip list --format=freeze` there instead.",
        )
    return path.resolve().as_uri()


def local_path(address: str) -> Path | None:
    return Path(unquote(urlsplit(address).path)) if address.startswith("file://") else None


def local_folder(address: str) -> Path | None:
    return path if (path := local_path(address)) and path.is_dir() else None
