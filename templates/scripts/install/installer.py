"""The rest of an install, run by the Python that it has just been given."""

from __future__ import annotations

import errno
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from kernelspec import register_kernel
from payload import PREFIX, WORK, Failure, NeedsUpload, Payload, say
from wheels import install_groups, merge

ACTIVATE = PREFIX / "bin/activate"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_CACHES = (
    "import json, torch.hub, huggingface_hub.constants as hub;"
    "print(json.dumps({'hub': hub.HF_HUB_CACHE, 'torch': torch.hub._get_torch_home()}))"
)


def write_files(plan: dict[str, Any], slimmed: list[dict[str, Any]]) -> None:
    manifest = WORK / "files/etc/torchkiln/image.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "slimmed": slimmed}, indent=1, sort_keys=True))
    merge(WORK / "files", PREFIX)
    lines = [
        "# Use it with: source THIS_FILE",
        f"export TORCHKILN_PREFIX={shlex.quote(str(PREFIX))}",
        *plan["activation"],
    ]
    ACTIVATE.write_bytes(os.fsencode("\n".join(lines) + "\n"))


def in_environment(program: str) -> str:
    command = ["sh", "-c", '. "$0" && exec python -I -c "$1"', str(ACTIVATE), program]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        fix = f"mend that, and run this again. If files of {PREFIX} were altered, delete it first."
        raise Failure(f"the environment does not work here: {last}", fix, 3)
    return done.stdout


def unpack_models(models: dict[str, str], payload: Payload) -> None:
    say("unpack the models ...")
    caches = json.loads(in_environment(_CACHES))
    for name, sha256 in models.items():
        cache, _, path = name.partition("/")
        if not (target := Path(caches[cache], path)).exists() or target.parent.name == "refs":
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = target.with_name(f".{target.name}.partial")
            payload.put(sha256, partial)
            partial.replace(target)


def main(bundle: str, start: str, store: str, wants_kernel: str, without_torch: str) -> None:
    plan = json.loads((WORK / "plan.json").read_text())
    is_online = plan["indexes"] is not None
    payload = Payload(Path(bundle), int(start), plan["places"], Path(store) if store else None, is_online)
    write_files(plan, install_groups(plan, payload, plan["torch_groups"] if without_torch else []))
    if plan["models"]:
        unpack_models(plan["models"], payload)
    if is_online:
        return  # the run's own check comes next
    in_environment("import torch, torchvision")
    if wants_kernel:
        register_kernel(plan["cell"], ACTIVATE, PREFIX / plan["kernel_root"])
    if not shutil.which("g++"):
        say("warning: there is no g++ here, so torch.compile will not work.\nfix:     apt install g++")
    say(f"{plan['cell']} is installed. In each new shell:\n  source {shlex.quote(str(ACTIVATE))}")


def stop(number: int, frame: object) -> None:
    """Once: after a terminal's Ctrl-C the builder sends a signal too."""
    for each in _STOP_SIGNALS:
        signal.signal(each, lambda number, frame: None)
    raise KeyboardInterrupt


if __name__ == "__main__":
    for number in _STOP_SIGNALS:
        signal.signal(number, stop)
    try:
        try:
            main(*sys.argv[1:])
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            fix = f"{'free some space' if is_full else 'mend that'}, and run this again."
            raise Failure(f"cannot write {error.filename or PREFIX}: {error.strerror}.", fix, 3) from None
    except NeedsUpload as missing:
        print(*missing.hashes)
        sys.exit(os.EX_TEMPFAIL)
    except Failure as failure:
        say(f"error: {failure.cause}\nfix:   {failure.fix}")
        sys.exit(failure.status)
    except KeyboardInterrupt:
        say("stopped; the same command goes on")
        sys.exit(130)
    finally:
        shutil.rmtree(WORK, ignore_errors=True)
