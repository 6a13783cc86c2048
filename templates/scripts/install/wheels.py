"""Brings the prefix's packages to the locked ones. A group is unpacked aside, and its marks are moved in last."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from download import choose_index, download_into
from payload import PREFIX, WORK, Failure, Payload, say
from slimming import slim

SITE = Path(sysconfig.get_path("purelib")).relative_to(PREFIX)
# A container sees every core of its host, and has the memory for a few compilers.
_MOST_COMPILERS = 8


def install_groups(plan: dict[str, Any], payload: Payload, later: list[str]) -> list[dict[str, Any]]:
    """Returns what has been slimmed, now or before. The groups named in `later` are left out."""
    mark, groups = plan["mark"], [group for group in plan["groups"] if group["name"] not in later]
    rules = [rule for rule in plan["slim"] if rule["action"] != "strip" or shutil.which("strip")]
    if plan["indexes"] is not None:  # all at once, so that one is unpacked while another downloads
        groups = [{"name": "the packages", "root": ".", "wheels": [w for group in groups for w in group["wheels"]]}]
        rules = [rule for rule in rules if rule["action"] != "strip"]
    for group in groups:
        there = {file.name for file in _marks(PREFIX / group["root"], mark)}
        if wheels := [wheel for wheel in group["wheels"] if mark + wheel["sha256"] not in there]:
            say(f"install {group['name']} ...")
            _install(wheels, PREFIX / group["root"], payload, rules, plan)
    wanted = {mark + wheel["sha256"] for group in plan["groups"] for wheel in group["wheels"]}
    if others := [_name(file.parent) for file in _marks(PREFIX, mark) if file.name not in wanted]:
        say(f"these stay from an earlier install, and pip can uninstall them: {' '.join(others)}")
    return [item for file in _marks(PREFIX, mark) for item in json.loads(file.read_text())]


def _marks(root: Path, mark: str) -> list[Path]:
    return sorted((root / SITE).glob(f"*.dist-info/{mark}*"))


def _install(
    wheels: list[dict[str, Any]], root: Path, payload: Payload, rules: list[Any], plan: dict[str, Any]
) -> None:
    stage, mark, is_online = WORK / "stage", plan["mark"], plan["indexes"] is not None
    remote = [wheel for wheel in wheels if is_online and not payload.has(wheel["sha256"])]
    index = choose_index(plan, payload, remote) if is_online else None
    files = sorted(WORK / wheel["path"] for wheel in wheels if wheel not in remote)
    for wheel in (wheel for wheel in wheels if wheel not in remote):
        payload.put(wheel["sha256"], WORK / wheel["path"])
    # The script has judged this system's glibc, and knows which wheels can do with an older one than they name.
    options = ["--no-deps", "--link-mode=hardlink", f"--python-platform={plan['platform']}", "--prefix", str(stage)]
    if index and payload.store:
        download_into(options, remote, index, payload.store / "uv-cache")
    if files:
        _uv("install", "--no-index", *options, *files)
    for litter in (*files, *stage.glob(".lock")):
        litter.unlink()
    shutil.rmtree(WORK / "cache", ignore_errors=True)
    infos = {_name(info): info for info in (stage / SITE).glob("*.dist-info")}
    records = {name: (info / "RECORD").read_text() for name, info in infos.items()}
    slimmed = slim(stage / SITE, rules)
    for wheel in wheels:
        info = infos[wheel["name"]]
        own = [item for item in slimmed if f"{item['file']}," in records[wheel["name"]]]
        (info / (mark + wheel["sha256"])).write_text(json.dumps(own))
        with (info / "RECORD").open("a") as record:
            print(f"{info.name}/{mark}{wheel['sha256']},,", file=record)
    if not is_online:
        _compile(stage / SITE, root / SITE)
    _uninstall([info for info in (root / SITE).glob("*.dist-info") if _name(info) in infos], root)
    for info in infos.values():
        info.rename(WORK / info.name)
    merge(stage, root)
    for info in infos.values():
        (WORK / info.name).rename(root / SITE / info.name)
    shutil.rmtree(stage)


def _compile(site: Path, home: Path) -> None:
    compilers = min(_MOST_COMPILERS, len(os.sched_getaffinity(0)))
    command = [sys.executable, "-I", "-m", "compileall", f"-j{compilers}", "-x", "/site-packages/.*/tests/"]
    # It fails on the templates and Python 2 files that packages ship; nothing imports those.
    with subprocess.Popen(
        [*command, "-d", home, site], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as compiler:
        compiler.wait()  # also after an interrupt, since its workers would outlive a kill


def _name(info: Path) -> str:
    return re.sub(r"[-_.]+", "-", info.stem.rpartition("-")[0]).lower()


def _uninstall(infos: list[Path], root: Path) -> None:
    if whole := [_name(info) for info in infos if (info / "RECORD").exists() and (info / "METADATA").exists()]:
        _uv("uninstall", "--prefix", root, *whole)
    for info in infos:
        shutil.rmtree(info, ignore_errors=True)


def merge(source: Path, target: Path) -> None:
    """Moves what `source` holds into `target`, over files of the same names."""
    target.mkdir(parents=True, exist_ok=True)
    for child in source.iterdir():
        if child.is_dir() and (target / child.name).is_dir():
            merge(child, target / child.name)
        else:
            child.replace(target / child.name)


def _uv(command: str, *arguments: str | Path) -> None:
    options: list[str | Path] = [
        "--quiet",
        "--no-config",
        "--offline",
        "--cache-dir",
        WORK / "cache",
        "--python",
        sys.executable,
    ]
    (WORK / "uv").chmod(0o755)
    # None of the user's settings for uv. Two wheels may hold one path: which is written last must not be a race.
    environ = {"UV_NO_INSTALLER_METADATA": "1", "UV_CONCURRENT_INSTALLS": "1", "UV_CONCURRENT_DOWNLOADS": "4"}
    done = subprocess.run(
        [WORK / "uv", "pip", command, *options, *arguments], env=environ, capture_output=True, text=True
    )
    if done.returncode:
        raise Failure(f"uv could not {command} the wheels: {done.stderr.strip()}", "mend that, and run this again.")
