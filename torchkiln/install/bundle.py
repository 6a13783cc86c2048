"""The bundle, an offline installer: a shell script, a tar archive with Python, and then the wheels and models."""

import json
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import jinja2

from torchkiln import digests
from torchkiln.clients.store import Store
from torchkiln.files import atomic_write, source_files
from torchkiln.image import derived
from torchkiln.image.context import stream, verified
from torchkiln.image.disk import UNPACKED
from torchkiln.install.environment import KERNEL_ROOT, MARK, MARKS, PYTHON_BYTES, Environment
from torchkiln.lock.entries import Wheel

HEADER_BYTES = 2**16


def write_bundle(
    environment: Environment, store: Store, to: Path, *, wheels: list[Wheel], models: Mapping[str, Path] | None = None
) -> None:
    """The bundle embeds `wheels`, and reads any others from the store. `models` is keyed by cache path."""
    with store.scratch() as scratch:
        own = {wheel.sha256: scratch / wheel.filename for wheel in environment.runtime}
        for wheel, data in environment.runtime.items():
            own[wheel.sha256].write_bytes(data)
        cached = {name: digests.of_file(file) for name, file in (models or {}).items()}
        payload = {wheel.sha256: verified(store, wheel) for wheel in wheels if wheel.sha256 not in own} | own
        payload |= {cached[name]: file for name, file in (models or {}).items()}
        places, offset = {}, 0
        for sha256, file in payload.items():
            places[sha256] = [offset, file.stat().st_size]
            offset += file.stat().st_size
        boot = _write_boot(environment, store, scratch, {"places": places, "models": cached})
        # A wheel is copied out before it is unpacked.
        copies = [sum(places[w.sha256][1] for w in group.wheels if w.sha256 in places) for group in environment.groups]
        spare = max(copies, default=0) + sum(places[sha256][1] for sha256 in cached.values())
        script = header(environment, store, boot=boot, payload_bytes=offset, spare_bytes=spare)
        with atomic_write(to) as partial:
            with partial.open("wb") as bundle:
                bundle.write(script)
                for file in (boot, *payload.values()):
                    with file.open("rb") as source:
                        shutil.copyfileobj(source, bundle, 2**22)
            partial.chmod(0o755)


def header(
    environment: Environment, store: Store, *, boot: Path | None = None, payload_bytes: int = 0, spare_bytes: int = 0
) -> bytes:
    """The bundle's shell script. Even without the payload it can run `--check`."""
    text = (environment.recipe.project.templates / "install.sh.j2").read_text()
    templates = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    templates.filters["word"] = lambda value: shlex.quote(str(value))
    # Some indexes report no sizes.
    sizes = {w: store.path(w.sha256).stat().st_size if store.has(w.sha256) else w.size for w in environment.wheels()}
    boot_bytes = boot.stat().st_size if boot else 0
    script = templates.from_string(text).render(
        environment=environment,
        platform=environment.recipe.locks.platform,
        header_bytes=HEADER_BYTES,
        boot_bytes=boot_bytes,
        boot_sha256=digests.of_file(boot) if boot else "",
        total_bytes=HEADER_BYTES + boot_bytes + payload_bytes,
        base_kb=PYTHON_BYTES // 1000,
        spare_kb=spare_bytes // 1000,
        wheels=[(wheel.sha256[:12], int(UNPACKED * size) // 1000) for wheel, size in sizes.items()],
        marks=MARKS,
        mark=MARK,
    )
    assert len(script.encode()) < HEADER_BYTES
    return script.encode().ljust(HEADER_BYTES, b"\n")


def _write_boot(environment: Environment, store: Store, scratch: Path, more: Mapping[str, object]) -> Path:
    project, locks = environment.recipe.project, environment.recipe.locks
    plan = {
        "cell": environment.name,
        "groups": [asdict(group) for group in environment.groups],
        "slim": [rule.model_dump() for rule in project.matrix.slim],
        "activation": environment.activation,
        "platform": f"{locks.platform}-manylinux_2_40",
        "kernel_root": KERNEL_ROOT,
        "mark": MARK,
        **more,
    }
    scripts = project.templates / "scripts"
    files: dict[str, bytes | Path] = {str(name): data for name, data in source_files(scripts / "install").items()}
    files |= {"slimming.py": scripts / "slimming.py", "plan.json": json.dumps(plan).encode()}
    files |= {f"files/{name}": data for name, data in environment.files.items()}
    files |= {f"packages/{package.filename}": verified(store, package) for package in locks.python.entries}
    for tool in (derived.micromamba(locks.micromamba.entries), derived.uv(locks.uv.entries)):
        tool.write(store, scratch / tool.recipe)
        files[tool.recipe] = scratch / tool.recipe
    with (scratch / "boot.tar").open("wb") as boot:
        boot.writelines(stream(files))
    return scratch / "boot.tar"
