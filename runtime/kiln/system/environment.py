"""The image's manifest, and the environment for any user id, a read-only root and a mirror.

Run as a module, it prints that environment for a shell.
"""

import contextlib
import getpass
import json
import logging
import os
import platform
import pwd
import re
import shlex
import stat
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln.errors import InputError
from kiln.system.machine import without_system_cuda

DEFAULT_PATH = "/etc/torchkiln/image.json"
FORMAT = 1

Version = tuple[int, ...]

TEMPORARY = (Path("/tmp"), Path("/var/tmp"))
SHARED_MEMORY = Path("/dev/shm")

# Variable → its usual folder below ~/.cache, and the variables that would have moved it.
_MODEL_CACHES = {
    "HF_HUB_CACHE": ("huggingface/hub", "HF_HOME"),
    "HF_DATASETS_CACHE": ("huggingface/datasets", "HF_HOME"),
    "TORCH_HOME": ("torch", "TORCH_HOME"),
}

# Variable → where its library looks when it is unset: below another variable's folder. Parents come first.
DEFAULTS = {
    "XDG_CACHE_HOME": ("HOME", ".cache"),
    "XDG_CONFIG_HOME": ("HOME", ".config"),
    "XDG_DATA_HOME": ("HOME", ".local/share"),
    "HF_HOME": ("XDG_CACHE_HOME", "huggingface"),
    "HF_HUB_CACHE": ("HF_HOME", "hub"),
    "HF_MODULES_CACHE": ("HF_HOME", "modules"),
    "HF_DATASETS_CACHE": ("HF_HOME", "datasets"),
    "HF_XET_CACHE": ("HF_HOME", "xet"),
    "TORCH_HOME": ("XDG_CACHE_HOME", "torch"),
    "TORCHINDUCTOR_CACHE_DIR": ("TMPDIR", "torchinductor_{user}"),
    "TRITON_CACHE_DIR": ("HOME", ".triton/cache"),
    "MPLCONFIGDIR": ("XDG_CONFIG_HOME", "matplotlib"),
    "IPYTHONDIR": ("HOME", ".ipython"),
    "JUPYTER_CONFIG_DIR": ("HOME", ".jupyter"),
    "JUPYTER_DATA_DIR": ("XDG_DATA_HOME", "jupyter"),
    "JUPYTER_RUNTIME_DIR": ("JUPYTER_DATA_DIR", "runtime"),
}
USEFUL_READ_ONLY = {"HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "JUPYTER_CONFIG_DIR"}
HOLDS_CODE = {"TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"}

SOURCES_LIST = Path("/etc/apt/sources.list")
_SOURCE_LINE = re.compile(
    r"^([ \t]*deb(?:-src)?[ \t]+(?:\[[^\]\n]*\][ \t]+)?)(https?://\S+)([ \t]+)(\S+)", re.MULTILINE
)

_HUB = "https://huggingface.co"
_IGNORING_THE_SWITCH = ("quantization-bitsandbytes", "rwkv", "yoso", "mra", "cv-utils")
NO_HUB_KERNELS = {
    "USE_HUB_KERNELS": "0",
    # These are loaded whatever that switch says. With a folder that does not exist, each falls back to its own code.
    "LOCAL_KERNELS": ":".join(f"kernels-community/{name}=/hub-kernels-are-off" for name in _IGNORING_THE_SWITCH),
}
"""Transformers and bitsandbytes would download native code that no lock covers. The images set these too."""


@dataclass(frozen=True, kw_only=True)
class Build:
    """One build of torch, and the hardware that it needs."""

    torch: str
    cuda: str
    architectures: tuple[Version, ...]
    min_driver: str
    image: str | None = None
    """None for a torch that came with no image."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    cell: str
    build: Build
    cells: tuple[Build, ...]
    """Every cell of the matrix, best first."""
    mirrors: Mapping[str, Mapping[str, str]]
    """Profile → client → address."""


def parse_version(text: str) -> Version:
    return tuple(int(part) for part in text.split("."))


def installed_manifest() -> Path | None:
    """`torchkiln install` keeps it below its prefix."""
    path = Path(sys.prefix + DEFAULT_PATH)
    return path if path.exists() else None


def load_manifest() -> Manifest | None:
    """None outside an image or an install."""
    override = os.environ.get("KILN_MANIFEST")
    path = Path(override or installed_manifest() or DEFAULT_PATH)
    fix = "point KILN_MANIFEST at an image's image.json, or unset it." if override else "rebuild the image."
    try:
        return _manifest(json.loads(path.read_bytes()))
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not override:
            return None
        raise InputError(f"cannot read the manifest {path}: {error.strerror}.", fix) from None
    except KeyError as error:
        raise InputError(f"the manifest {path} lacks {error}.", fix) from None
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"the manifest {path} is not valid: {error}.", fix) from None


def _manifest(document: dict[str, Any]) -> Manifest:
    if document["format"] != FORMAT:
        raise ValueError(f"it has format {document['format']}, and this runtime reads format {FORMAT}")
    return Manifest(
        cell=document["cell"],
        build=_build(document),
        cells=tuple(_build(cell) for cell in document.get("cells", ())),
        mirrors={
            name: {client: address for client, address in profile.items() if address and isinstance(address, str)}
            for name, profile in document.get("mirrors", {}).items()
        },
    )


def _build(entry: dict[str, Any]) -> Build:
    parse_version(entry["min_driver"])  # validated here, where the message can name the file
    return Build(
        image=entry["image"],
        torch=entry["torch"],
        cuda=entry["cuda"],
        architectures=tuple(parse_version(name) for name in entry["architectures"]),
        min_driver=entry["min_driver"],
    )


def nearest_existing(path: Path) -> Path:
    path = path.absolute()
    return next(level for level in (path, *path.parents) if os.path.lexists(level))


def can_write(folder: Path) -> bool:
    """Whether the folder can be written to, or could be made."""
    existing = nearest_existing(folder)
    return os.access(existing, os.W_OK | os.X_OK) and existing.is_dir()


def can_run_code(folder: Path) -> bool:
    """Compiled kernels cannot be loaded from a noexec mount, which /dev/shm and Docker's --tmpfs are."""
    return can_write(folder) and not os.statvfs(nearest_existing(folder)).f_flag & os.ST_NOEXEC


def for_temporary_files() -> Path | None:
    # Unix sockets are created here, and a mounted folder may not support them.
    return _private_folder([*TEMPORARY, SHARED_MEMORY, *_working_folder()])


def for_caches() -> Path | None:
    # Shared memory comes last: Docker's 64 MB would not hold a model.
    return _private_folder([*TEMPORARY, *_working_folder(), SHARED_MEMORY])


def for_code() -> Path | None:
    parents = [*TEMPORARY, *_working_folder(), SHARED_MEMORY]
    return _private_folder([parent for parent in parents if can_run_code(parent)])


def _working_folder() -> list[Path]:
    try:
        return [Path.cwd()]
    except OSError:
        return []


def _private_folder(parents: Sequence[Path]) -> Path | None:
    for parent in parents:
        folder = parent / f".kiln-{os.getuid()}"
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            status = folder.lstat()
        except OSError:
            continue
        # On a shared machine someone else may have taken the name, and code is loaded from here.
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and can_write(folder):
            return folder
    return None


@dataclass(frozen=True, kw_only=True)
class Platform:
    name: str
    persistent_disks: tuple[Path, ...]
    """They outlive the container. The best one for a run comes first."""
    caches: Path | None
    """The disk for caches: large files, and many of them."""
    loses_system_disk: bool
    ephemeral_disks: tuple[Path, ...] = ()
    """Mounts that are deleted with the container."""
    tensorboard: Path | None = None
    """Where the platform's own TensorBoard looks."""

    def keeps(self, folder: Path) -> bool:
        return any(folder.resolve().is_relative_to(disk.resolve()) for disk in self.persistent_disks)


def find_platform() -> Platform | None:
    # Both platforms log in as root.
    home = Path(os.environ.get("HOME") or "/root")
    data, shared, public, private = (home / name for name in ("autodl-tmp", "autodl-fs", "autodl-pub", "private_data"))
    disks = tuple(disk for disk in (data, shared) if os.path.isdir(disk))  # noqa: PTH112  (never raises)
    if disks or os.path.lexists(public) or "AutoDLContainerUUID" in os.environ:
        # Ordinary instances have the container's id too, but with a region and no deployment.
        is_elastic = "AutoDLDeploymentUUID" in os.environ or (
            "AutoDLContainerUUID" in os.environ and "AutoDLRegion" not in os.environ
        )
        return Platform(
            name="AutoDL",
            persistent_disks=tuple(disk for disk in disks if disk == shared or not is_elastic),
            caches=data if data in disks else None,  # the shared disk holds only 200,000 files
            loses_system_disk=is_elastic,
            ephemeral_disks=(data,) if is_elastic else (),
            tensorboard=home / "tf-logs",
        )
    # Anyone may have a folder of that name.
    if os.path.isdir(private) and (home == Path("/root") or os.path.lexists(home / "public_data")):  # noqa: PTH112
        return Platform(name="SCNet", persistent_disks=(private,), caches=private, loses_system_disk=True)
    return None


def place_model_caches() -> None:
    """Moves model caches to the platform's data disk, except those that the user has set or started to fill."""
    site = find_platform()
    if (
        not site
        or not (disk := site.caches or next(iter(site.persistent_disks), None))
        or os.environ.get("XDG_CACHE_HOME")
    ):
        return
    for variable, (below, parent) in _MODEL_CACHES.items():
        usual = Path(os.environ.get("HOME") or "/root", ".cache", below)
        moved = disk / ".cache" / below
        if not os.environ.get(variable) and not os.environ.get(parent) and (_is_filled(moved) or not _is_filled(usual)):
            os.environ[variable] = str(moved)


def _is_filled(cache: Path) -> bool:
    return any(path.is_dir() for path in cache.glob("[!.]*"))


def run_named(path: Path) -> Path:
    """A run that `runs_folder` has put on another disk is still found as runs/NAME, or NAME."""
    moved = runs_folder(path.name)
    return moved if not path.exists() and path.parent in (Path(), Path("runs")) and moved.is_dir() else path


def is_remote() -> bool:
    """Under `torchkiln run --host`, which takes home what is written below the working directory."""
    return "TORCHKILN_REMOTE" in os.environ


def runs_folder(name: str = "") -> Path:
    """`runs/NAME` in the working directory, unless its disk is small or ephemeral. An existing run stays in place."""
    here, site = Path("runs", name), find_platform()
    if not site or not site.persistent_disks or site.keeps(here) or is_remote():
        return here
    if name and ((here / "settings.json").exists() or Path(f"{here}-tune", "study.json").exists()):
        return here
    # Respect a disk that the user has mounted and made the working directory.
    is_own_mount = Path.cwd().stat().st_dev != site.persistent_disks[0].parent.stat().st_dev and os.access(".", os.W_OK)
    if is_own_mount and not any(
        here.resolve().is_relative_to(disk.resolve()) for disk in (*site.ephemeral_disks, Path("/dev"))
    ):
        return here
    return site.persistent_disks[0] / here


def place_folders() -> None:
    original = dict(os.environ)
    if not _make(_location("TMPDIR", original)):
        _move("TMPDIR", for_temporary_files())
    if not _make(_location("HOME", original)):
        _move("HOME", for_caches())
    for variable in DEFAULTS:
        before, now = _location(variable, original), _location(variable, os.environ)
        if before != now and os.path.lexists(before) and _is_usable(variable, before):
            # A cache mounted below the old home stays in use.
            os.environ[variable] = str(before)
        elif not _is_usable(variable, now):
            parent = for_code() if variable in HOLDS_CODE else None
            if parent or not can_write(now):
                _move(variable, parent or for_caches())


def _location(variable: str, environ: Mapping[str, str]) -> Path:
    if value := environ.get(variable):
        # Dockerfiles and job forms pass "~" on unexpanded, and the libraries expand it.
        below_home = value.startswith("~/") and variable != "HOME"
        return _location("HOME", environ) / value[2:] if below_home else Path(value)
    if variable == "TMPDIR":
        return TEMPORARY[0]
    if variable == "HOME":
        return _passwd_home()
    parent, name = DEFAULTS[variable]
    return _location(parent, environ) / name.format(user=getpass.getuser())


def _passwd_home() -> Path:
    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        return Path(os.devnull)  # no home at all


def _is_usable(variable: str, folder: Path) -> bool:
    if variable in HOLDS_CODE:
        return can_run_code(folder)
    return can_write(folder) or (variable in USEFUL_READ_ONLY and _has_content(folder))


def _has_content(folder: Path) -> bool:
    try:
        return any(folder.iterdir())
    except OSError:
        return False


def _make(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.path.lexists(folder) and can_write(folder)


def _move(variable: str, parent: Path | None) -> None:
    """With nowhere to write the variable stays as it is: a shell must still start."""
    if parent and _make(folder := parent / variable.lower()):
        os.environ[variable] = str(folder)


def apply_mirror() -> None:
    name = os.environ.get("KILN_MIRROR")
    if not name:
        return
    try:
        profile = _profile(name)
    except InputError as error:
        print(f"warning: {error.cause}\nfix:     {error.fix}", file=sys.stderr)
        del os.environ["KILN_MIRROR"]  # so that the programs started from here do not repeat the warning
        return
    for variable, address in _variables(profile).items():
        if address and not os.environ.get(variable):
            os.environ[variable] = address
    if installed_manifest():
        return  # outside an image, apt's configuration belongs to the machine's owner
    # Only root on a writable file system can use apt at all.
    with contextlib.suppress(OSError, UnicodeError):
        sources = SOURCES_LIST.read_text()
        if (mirrored := mirrored_sources(sources, profile, ubuntu=_is_ubuntu())) != sources:
            SOURCES_LIST.write_text(mirrored)


def mirrored_sources(sources: str, profile: Mapping[str, str], *, ubuntu: bool) -> str:
    """The text of a one-line-format sources.list, with the profile's addresses."""

    def mirrored(line: re.Match[str]) -> str:
        start, address, gap, suite = line.groups()
        # Ubuntu keeps its security suite in the same archive.
        client = "ubuntu" if ubuntu else "apt_security" if suite.endswith("-security") else "apt"
        return f"{start}{profile.get(client, address)}{gap}{suite}"

    return _SOURCE_LINE.sub(mirrored, sources)


def _profile(name: str) -> Mapping[str, str]:
    manifest = load_manifest()
    profiles = manifest.mirrors if manifest else {}
    if name not in profiles:
        # A user may have put a URL here, and a URL may hold a password.
        shown = "a URL" if "/" in name or "@" in name else repr(name)
        raise InputError(
            f"KILN_MIRROR is {shown}, which is not a mirror profile; using the default sources.",
            f"use one of: {', '.join(sorted(profiles))}."
            if profiles
            else "unset it: no mirror profiles are installed.",
        )
    return profiles[name]


def _variables(profile: Mapping[str, str]) -> dict[str, str | None]:
    # conda and mamba append the channel's name to the alias.
    alias, _, channel = profile.get("conda", "").rstrip("/").rpartition("/")
    conda = alias if channel == "conda-forge" else None
    return {
        "PIP_INDEX_URL": profile.get("pip"),
        # UV_INDEX_URL is the older name of the same setting, and would lose to the new one.
        "UV_DEFAULT_INDEX": None if os.environ.get("UV_INDEX_URL") else profile.get("pip"),
        "HF_ENDPOINT": profile.get("models"),
        "CONDA_CHANNEL_ALIAS": conda,
        "MAMBA_CHANNEL_ALIAS": conda,
    }


def _is_ubuntu() -> bool:
    try:
        return platform.freedesktop_os_release().get("ID") == "ubuntu"
    except OSError:
        return False


def prepare() -> None:
    """Call it before torch is imported. A second call changes nothing."""
    _name_the_user()
    place_model_caches()
    place_folders()
    apply_mirror()
    turn_hub_kernels_off()
    if os.environ.get("HF_ENDPOINT", _HUB).rstrip("/") not in (_HUB, ""):
        os.environ.setdefault("HF_HUB_DISABLE_XET", "1")  # Xet bypasses a mirror, for hosts that may be blocked
    # CUDA otherwise orders different GPU models by their estimated speed, which NVML cannot reproduce.
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")


def wants_hub_kernels() -> bool:
    return os.environ.get("USE_HUB_KERNELS", "").upper() in ("1", "ON", "YES", "TRUE")


def turn_hub_kernels_off() -> None:
    if not wants_hub_kernels():
        for name, value in NO_HUB_KERNELS.items():
            os.environ.setdefault(name, value)
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would advise installing them
    elif os.environ.get("LOCAL_KERNELS") == NO_HUB_KERNELS["LOCAL_KERNELS"]:
        del os.environ["LOCAL_KERNELS"]


def _name_the_user() -> None:
    """torch calls getpass.getuser(), which fails for a user id that has no passwd entry."""
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        name = os.environ.get("USER") or os.environ.get("LOGNAME") or f"user{os.getuid()}"
        for variable in ("USER", "LOGNAME"):
            os.environ[variable] = os.environ.get(variable) or name


if __name__ == "__main__":
    before = dict(os.environ)
    prepare()
    if search_path := os.environ.get("LD_LIBRARY_PATH"):
        os.environ["LD_LIBRARY_PATH"] = without_system_cuda(search_path)
    lines = [f"export {name}={shlex.quote(value)}\n" for name, value in os.environ.items() if before.get(name) != value]
    lines += [f"unset {name}\n" for name in before if name not in os.environ]
    sys.stdout.buffer.write(os.fsencode("".join(lines)))
