"""The user's repository: the matrix that `init` creates in it, its code that goes into the image, and its revisions."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit

from torchkiln import progress
from torchkiln.clients import process
from torchkiln.credentials import holds_credentials
from torchkiln.customize.local_projects import OUR_FILES
from torchkiln.errors import InputError
from torchkiln.files import read_text, write_text
from torchkiln.matrix.model import BASE_FLAVOR, Cell
from torchkiln.matrix.project import BUILT_IN_ROOT, MATRIX_FILE, Project
from torchkiln.render import write_rendered

WORKFLOW = Path(".github/workflows/torchkiln.yml")
_IN_LOCKS = ("lock.txt", "built/")
_MAX_CODE_BYTES = 500_000_000
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----")


def init_matrix(
    root: Path, image: Mapping[str, Any], apt: Sequence[str], cells_for: Callable[[Project], list[Cell]]
) -> Project:
    """`image` holds keys of `[image]`. `cells_for` gets the project as it would be with all of torchkiln's cells."""
    if (root / MATRIX_FILE).exists():
        raise InputError(f"{root / MATRIX_FILE} already exists.", "edit it, or remove it to start again.")
    document: Any = tomlkit.parse((BUILT_IN_ROOT / MATRIX_FILE).read_text("utf-8"))
    document["image"].update({key: value for key, value in image.items() if value})
    packages = document["flavors"][BASE_FLAVOR]["apt"]
    packages.extend(name for name in dict.fromkeys(apt) if name not in packages)
    draft = _validated(root, document)
    cells = cells_for(draft)
    for position in reversed(range(len(draft.matrix.cells))):
        if draft.matrix.cells[position] not in cells:
            del document["cells"][position]
    return _with_cells(root, document, [cell for cell in cells if cell not in draft.matrix.cells], default=cells[0])


def add_cell(project: Project, cell: Cell, *, is_default: bool) -> Project:
    if not (file := project.root / MATRIX_FILE).is_file():
        raise InputError(f"`add` edits {MATRIX_FILE}, which {project.root} lacks.", "start one with `torchkiln init`.")
    is_new = cell.name not in (each.name for each in project.matrix.cells)
    if not is_new and not is_default:
        raise InputError(f"the matrix already has {cell.name}.", f"use it, or edit it in {file}.")
    document = tomlkit.parse(read_text(file))
    return _with_cells(project.root, document, [cell] if is_new else [], default=cell if is_default else None)


def _with_cells(root: Path, document: Any, cells: Sequence[Cell], default: Cell | None) -> Project:
    """The built-in locks are copied too, so that the first pins are tested ones."""
    for cell in cells:
        document.setdefault("cells", tomlkit.aot()).append(cell.model_dump(mode="json", exclude_defaults=True))
    if default:
        document["image"]["default_cell"] = default.name
    project, shipped = _validated(root, document), Project.load(BUILT_IN_ROOT)
    write_text(root / MATRIX_FILE, tomlkit.dumps(document))
    patterns = ["system/*", "tools/*"]
    for cell in project.matrix.cells:
        patterns += [f"python/{cell.python}-*", f"nvcc/{cell.cuda}-*"]
        patterns += [f"{cell.name}/*"] if cell in shipped.matrix.cells else []
    for lock in (lock for pattern in patterns for lock in shipped.lockfiles.glob(pattern)):
        if not (copy := root / lock.relative_to(BUILT_IN_ROOT)).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(lock, copy)
    write_rendered(project)
    return project


def _validated(root: Path, document: Any) -> Project:
    """Before anything is written, so that a bad value leaves nothing behind."""
    with tempfile.TemporaryDirectory() as folder:
        write_text(Path(folder, "matrix.toml"), tomlkit.dumps(document))
        try:
            return Project(root, Project.load(Path(folder, "matrix.toml")).matrix)
        except InputError as error:
            raise InputError("these values cannot be used:\n" + error.cause.partition("\n")[2], "fix them.") from None


def show_to_git(root: Path, locks: Path | None) -> None:
    """Many a .gitignore has `*.json`, `*.txt` or `images/`. A clone without the locks would get other versions."""

    def is_ignored(name: str) -> bool:
        with suppress(process.ClientError, FileNotFoundError):
            return bool(process.run(["git", "check-ignore", "--no-index", "--", name], cwd=root))
        return False

    rules = []
    if is_ignored("images"):  # the user's own pictures stay hidden
        rules += ["!/images/", "/images/*"]
    if any(is_ignored(f"images/{name}") for name in ("matrix.toml", "expected.json", "2/Dockerfile.base")):
        rules += [f"!/images/{name}" for name in ("matrix.toml", "expected.json", "digests.json", "*-cuda*/")]
        rules.append("!/images/*-cuda*/**")
    if is_ignored("lockfiles/system/runtime.txt") or is_ignored("lockfiles/tools/uv.txt"):
        rules += ["!/lockfiles/", "!/lockfiles/**"]
    if locks and any(is_ignored(f"{(name := locks.relative_to(root).as_posix())}/{each}") for each in _IN_LOCKS):
        rules += [f"!/{name}/", f"!/{name}/**", f"/{name}/wheels/"]
    if rules:
        with (root / ".gitignore").open("a", encoding="utf-8") as file:
            file.write("\n\n# torchkiln: a clone needs these for the same image.\n" + "\n".join(rules) + "\n")
        progress.note("git ignored files that a clone needs, so .gitignore now has exceptions for them.")


def write_workflow(root: Path) -> None:
    if (root / WORKFLOW).exists():
        raise InputError(f"{root / WORKFLOW} already exists.", "edit it, or remove it to start again.")
    write_text(root / WORKFLOW, read_text(BUILT_IN_ROOT / "templates/github-workflow.yml"))


def certificates(project: Project) -> bytes:
    """Only the certificates, since such a file may hold a private key too."""
    found = []
    for name in project.matrix.image.ca_certificates:
        if not (blocks := _CERTIFICATE.findall(read_text(project.root / name))):
            fix = "convert it: openssl x509 -inform der -in FILE -out ca.pem"
            raise InputError(f"image.ca_certificates names {name}, which has no certificate in PEM format.", fix)
        found += blocks
    return "".join(f"{block}\n" for block in found).encode()


def checkout_of(root: Path, revision: str, scratch: Path, patch: Path | None = None) -> Path:
    """The project at that revision, in a repository of its own under `scratch`. The working tree is not touched."""
    try:
        commit = process.run(["git", "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"], cwd=root)
        below = process.run(["git", "rev-parse", "--show-prefix"], cwd=root).strip()
        top = process.run(["git", "rev-parse", "--show-toplevel"], cwd=root).strip()
        process.run(["git", "clone", "--quiet", "--shared", "--no-checkout", "--", top, "checkout"], cwd=scratch)
        process.run(["git", "checkout", "--quiet", "--detach", commit.strip()], cwd=scratch / "checkout")
        _check_out_submodules(Path(top), scratch / "checkout")
        if patch:
            process.run(["git", "apply", "--index", "--", patch.resolve()], cwd=scratch / "checkout")
    except (process.ClientError, FileNotFoundError) as error:
        fix = "run this in the project's repository, after `git fetch`."
        raise InputError(f"git cannot check out {revision}: {error}", fix) from None
    return scratch / "checkout" / below


def _check_out_submodules(original: Path, copy: Path) -> None:
    """From the original's own, with no network."""
    for entry in process.run(["git", "ls-files", "--stage", "-z"], cwd=copy).split("\0"):
        if (found := re.fullmatch(r"160000 (\w+) 0\t(.*)", entry)) and (original / found[2] / ".git").exists():
            commit, name = found.groups()
            process.run(["git", "clone", "--quiet", "--shared", "--no-checkout", "--", original / name, name], cwd=copy)
            process.run(["git", "checkout", "--quiet", "--detach", commit], cwd=copy / name)
            process.run(["git", "submodule", "init", "--", name], cwd=copy)
            _check_out_submodules(original / name, copy / name)


def code_files(project: Project) -> dict[str, bytes]:
    """File contents by relative path. Only files that git tracks, so that a stray `.env` or dataset stays out."""
    found: list[Path] = []
    for name in project.matrix.image.code:
        path = Path(os.path.normpath(project.root / name))
        if not path.exists() or not path.is_relative_to(project.root):
            raise InputError(f"image.code names {name}, which is not in {project.root}.", "fix it in the matrix.")
        tracked = [file for file in _tracked_files(project.root, path) if file.exists()]
        if not tracked:
            raise InputError(
                f"git tracks no file of {name}, and only tracked files are copied.", f"run `git add {name}`."
            )
        found += [file for file in tracked if not OUR_FILES.fullmatch(file.relative_to(project.root).as_posix())]
    for file in found:
        if file.is_dir():
            raise InputError(
                f"{file} is a link to a folder, or a submodule that is not checked out.",
                "replace the link with a copy, or run `git submodule update --init`.",
            )
        if not file.resolve().is_relative_to(project.root):
            raise InputError(f"{file} is a link to a file outside the repository.", "replace it with a copy.")
    if (size := sum(file.stat().st_size for file in set(found))) > _MAX_CODE_BYTES:
        raise InputError(
            f"image.code is {progress.size(size)}, over the limit of {progress.size(_MAX_CODE_BYTES)}.",
            "mount data and weights instead, with run.mounts.",
        )
    files = {file.relative_to(project.root).as_posix(): file.read_bytes() for file in sorted(found)}
    named = set(map(os.path.normpath, project.matrix.image.code))
    secret = [name for name in files if name not in named and holds_credentials(name, files[name])]
    if secret:
        listed = ", ".join(secret)
        progress.note_once(f"left out of the image as credentials: {listed}. To copy one, name it in image.code.")
    return {name: content for name, content in files.items() if name not in secret}


def _tracked_files(root: Path, path: Path) -> list[Path]:
    try:
        listing = process.run(
            ["git", "--literal-pathspecs", "ls-files", "--recurse-submodules", "-z", "--", path], cwd=root
        )
    except (process.ClientError, FileNotFoundError) as error:
        raise InputError(
            f"image.code takes the files that git tracks, and git cannot list them: {error}",
            "install git, and run `git init` and `git add` in the repository.",
        ) from None
    return [root / name for name in listing.split("\0") if name]
