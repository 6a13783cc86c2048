"""What made a run: its image, its code, the packages on top and the GPU. Each start records it. Imports no torch."""

import hashlib
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kiln.console import some
from kiln.observe.events import Noted, Started
from kiln.run_files import read_json
from kiln.rundir.secrets import CREDENTIAL_FILE, Secrets, secrets_in_source
from kiln.system.environment import DEFAULT_PATH, installed_manifest
from kiln.system.machine import Gpu

Environment = dict[str, Any]
_GIT_STATE = Path("/run/torchkiln/git-state")
"""`torchkiln run` mounts the commit and the diff there, since the image has no git."""
_GIT_DIFF = ("diff", "HEAD", "--no-ext-diff", "--no-textconv", "--no-color", "--src-prefix=a/", "--dst-prefix=b/")
"""With textconv, git would decrypt the files of git-crypt and SOPS, and the diff would not apply."""
_GIT_SECONDS = 5
_LONGEST_DIFF = 200_000


def describe_environment(gpus: Sequence[Gpu], driver: str | None) -> Environment:
    manifest_file = Path(os.environ.get("KILN_MANIFEST") or installed_manifest() or DEFAULT_PATH)
    manifest, sbom = read_json(manifest_file), read_json(manifest_file.with_name("sbom.cdx.json"))
    locked = {
        each["name"]: each["version"] for each in sbom.get("components", ()) if "pkg:pypi/" in each.get("purl", "")
    }
    packages = {name: version for name, version in _installed().items() if locked.get(name) != version}
    image = None
    if manifest:
        packages.pop("torchkiln-runtime", None)
        image = {
            "tag": os.environ.get("TORCHKILN_IMAGE_TAG") or manifest.get("image"),
            "reference": os.environ.get("TORCHKILN_IMAGE"),
            "id": os.environ.get("TORCHKILN_IMAGE_ID"),
            **{key: manifest.get(key) for key in ("cell", "flavor", "lock_digest")},
        }
    return {
        "image": image,
        "git": _git(),
        "python": platform.python_version(),
        "packages": packages,
        "gpus": [gpu.name for gpu in gpus],
        "driver": driver if gpus else None,
    }


def _installed() -> dict[str, str]:
    """By the folders' names, since reading each package's metadata would delay the start."""
    found: dict[str, str] = {}
    for folder in filter(os.path.isdir, reversed(sys.path)):
        for info in Path(folder).glob("*-*.dist-info"):
            name, _, version = info.stem.rpartition("-")
            found[re.sub(r"[-_.]+", "-", name).lower()] = version
    return dict(sorted(found.items()))


def _git() -> dict[str, Any] | None:
    try:
        given = Path(os.environ.get("TORCHKILN_GIT_STATE") or _GIT_STATE)
        state = given.read_bytes() if given.exists() else _run_git("rev-parse", "HEAD") + _run_git(*_GIT_DIFF)
    except (OSError, subprocess.SubprocessError):
        return {"commit": commit, "diff": None} if (commit := _head()) else None
    commit, _, diff = state.decode(errors="replace").partition("\n")
    kept = _shortened([each.partition("\n")[0] + "\n" if _is_of_credentials(each) else each for each in _by_file(diff)])
    found = [secret for each in _by_file(kept) for secret in secrets_in_source(each, is_python=_is_of_python(each))]
    shown = Secrets([], os.environ, known=found).hide_in(kept) if kept else ""
    is_whole = shown == diff and not re.search("\ufffd|^Binary files |^[+]Subproject commit ", diff, re.MULTILINE)
    return {"commit": commit, "diff": shown, "diff_is_whole": is_whole}


def _run_git(*words: str) -> bytes:
    environ = os.environ | {"GIT_OPTIONAL_LOCKS": "0"}
    return subprocess.check_output(
        ["git", *words], stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environ, timeout=_GIT_SECONDS
    )


def _by_file(diff: str) -> list[str]:
    return re.split(r"(?m)^(?=diff --git )", diff)


def _shortened(diffs: list[str]) -> str:
    """The longest go first, so that a notebook's output does not push out a script. A header has the file's hash."""
    excess = sum(map(len, diffs)) - _LONGEST_DIFF
    for number in sorted(range(len(diffs)), key=lambda number: -len(diffs[number])):
        if excess > 0:
            header = re.split(r"(?m)^(?=--- )", diffs[number], maxsplit=1)[0]
            excess, diffs[number] = excess - len(diffs[number]) + len(header), header
    return "".join(diffs)[:_LONGEST_DIFF]


def _is_of_python(diff: str) -> bool:
    return diff.partition("\n")[0].endswith((".py", '.py"'))


def _is_of_credentials(diff: str) -> bool:
    names = re.split(r'[/ "]', diff.partition("\n")[0])
    return "PRIVATE KEY-----" in diff or any(map(CREDENTIAL_FILE.fullmatch, names))


def _head() -> str | None:
    """With no git to ask."""
    with suppress(OSError, StopIteration, UnicodeError):
        git = next(folder / ".git" for folder in (Path.cwd(), *Path.cwd().parents) if (folder / ".git/HEAD").is_file())
        head = (git / "HEAD").read_text().strip()
        if (branch := head.removeprefix("ref: ")) == head:
            return head
        if (git / branch).is_file():
            return (git / branch).read_text().strip()
        return next(
            line.split()[0] for line in (git / "packed-refs").read_text().splitlines() if line.endswith(f" {branch}")
        )
    return None


def rows_of(environment: Environment) -> dict[str, str]:
    """For the report, and to compare two starts."""
    image, git, rows = environment.get("image"), environment.get("git"), dict[str, str]()
    if image:
        digest = (image.get("reference") or "").partition("@")[2] or image.get("id")
        rows |= {"image": image["tag"] + (f" ({digest})" if digest else ""), "lock": image["lock_digest"]}
    if git:
        rows["commit"] = git["commit"]
        if git["diff"] or git.get("diff_is_whole") is False:
            files = re.findall(r"(?m)^diff --git a/(.*) b/", git["diff"])
            rows["uncommitted changes"] = f"{some(files)} ({hashlib.sha256(git['diff'].encode()).hexdigest()[:8]})"
        else:
            rows["uncommitted changes"] = "unknown, since there was no git" if git["diff"] is None else "none"
    packages = ", ".join(f"{name} {version}" for name, version in environment.get("packages", {}).items())
    rows |= {"Python": environment.get("python", ""), "packages on top" if image else "packages": packages or "none"}
    if gpus := environment.get("gpus"):
        rows |= {
            "GPU": f"{len(gpus)} × {', '.join(dict.fromkeys(gpus))}",
            "driver": environment.get("driver") or "unknown",
        }
    return rows


def changes_since_last_start(events: Path, now: Environment) -> list[Noted]:
    if not (before := _last_environment(events)):
        return []
    old, new = (
        {name: text for name, text in rows_of(each).items() if "packages" not in name} for each in (before, now)
    )
    changes = _changed(old, new)
    if bool(before.get("image")) == bool(now["image"]):
        changes += _changed(before.get("packages", {}), now["packages"])
    return [Noted(message=f"changed since the last start: {some(changes, between='; ')}")] if changes else []


def _changed(old: dict[str, str], new: dict[str, str]) -> list[str]:
    def short(text: str) -> str:
        return re.sub(r"\b([0-9a-f]{12})[0-9a-f]{28,}", r"\1", text)

    differing = (name for name in old | new if old.get(name) != new.get(name))
    return [short(f"{name} {old.get(name, 'none')} -> {new.get(name, 'none')}") for name in differing]


def _last_environment(events: Path) -> Environment | None:
    found = None
    with suppress(OSError), events.open("rb") as lines:
        for line in (line for line in lines if b'"environment"' in line):
            with suppress(ValueError, LookupError, TypeError):  # a command may write to the file too
                record = json.loads(line)
                found = record["environment"] if record["event"] == Started.name else found
    return found if isinstance(found, dict) else None
