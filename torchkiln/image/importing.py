"""The import check: a build fails if one of the user's requirements cannot be imported in the image."""

import re

from torchkiln import progress
from torchkiln.clients import daemon
from torchkiln.customize.requirements_file import NO_IMPORT
from torchkiln.errors import InputError
from torchkiln.image.recipe import Recipe
from torchkiln.render.dockerfiles import CUDA_HOME

PASSED = "imported"
"""The store's folder of empty files, one for each set of requirements that has passed."""


def require_imports(recipe: Recipe, image: str) -> None:
    # The cell's unchanged packages are left to `verify`.
    required = [wheel.name for wheel in recipe.requirements if wheel.name in recipe.asked_for]
    if not (names := [*required, *recipe.at_risk]):
        return
    script = (recipe.project.templates / "scripts/verify/importing.py").read_text()
    env = {"HF_HUB_OFFLINE": "1", "HOME": "/tmp"} | ({"CUDA_HOME": CUDA_HOME} if recipe.locks.nvcc else {})
    with progress.task("import the requirements"):
        status, output = daemon.run(
            image, names, host={"network_mode": "none"}, entrypoint=["python", "-c", script], environment=env
        )
    failures = {}
    for outcome, name, text in re.findall(r"^@(importing|ok|gpu|failed) (\S+) (.*)", output, re.MULTILINE):
        failures[name, "died"] = f"{text} crashed Python with exit status {status}" if outcome == "importing" else ""
        if outcome == "failed" and name not in required:
            progress.warn(f"with the changed pins, the image's {name} does not work, and `train` may need it: {text}")
        elif outcome == "failed":
            failures[name, text] = text
        elif outcome == "gpu":
            progress.warn(f"{name} cannot be imported without a GPU, and so is not checked: {text}")
    versions = {wheel.name: wheel.pin for wheel in recipe.wheels}
    causes = [f"{versions[name]}: {text}" for (name, _), text in failures.items() if text]
    if causes or status:
        raise InputError(
            "a requirement is installed, but does not work.\n" + ("\n".join(causes) or output.strip()[-600:]),
            "add the missing package to the file or the missing library to the flavor's `apt`, pin another version, "
            f"or run `torchkiln lock --upgrade-package NAME`. To skip this check, end the line with `# {NO_IMPORT}`.",
        )
