"""Times building and pushing torchkiln's image against the usual Dockerfile: `python -m benchmarks.images`.

The usual Dockerfile installs the same wheels on the same base, in one `pip install`. Both start with the base built and
pushed, and with all wheels on this machine. torchkiln's image is also built on Docker's containerd store and on Podman,
which the benchmark starts. On each engine, it is then pulled by digest and runs `train`.

Run it as root on an idle machine, after `make test-release` has installed its tools. To make the first build cold,
it removes the cell's local images and the compressed layers.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import requests

from tests.support.commands import CHECKOUT, docker, torchkiln
from tests.support.engines import Engine, containerd_store, podman
from tests.support.registry import registry
from tests.support.web import serve
from tests.support.wheels import make_wheel
from torchkiln.clients import daemon
from torchkiln.clients.registry import Crane
from torchkiln.clients.store import Store
from torchkiln.image.builder import Builder
from torchkiln.image.layer_stack import HISTORY_PREFIX, LayerStack
from torchkiln.image.oci import Blob, BlobCache
from torchkiln.image.push import Pusher
from torchkiln.image.recipe import Recipe
from torchkiln.image.runner import run_steps
from torchkiln.image.step import runtime_wheel
from torchkiln.matrix.project import Project

USUAL = "torchkiln-usual:benchmark"
USUAL_DOCKERFILE = """\
FROM {base}
ARG WHEELS
COPY requirements.txt /requirements.txt
RUN python -m ensurepip && python -m pip install --no-cache-dir --no-index --find-links $WHEELS -r /requirements.txt
"""
Figures = dict[str, Any]


class Bench:
    def __init__(self, folder: Path, cell: str | None) -> None:
        self.folder, self.address, self.root = folder, "", folder / "project"
        for name in ("images", "lockfiles", "runtime"):
            shutil.copytree(CHECKOUT / name, self.root / name)
        project = Project.load(self.root)
        self.builder = Builder(project, project.mirrors(), Store())
        self.recipe: Recipe = self.builder.fetch(self.builder.recipe(project.matrix.cell(cell)))
        self.base = next(step for step in self.recipe.final_step.build_order() if step.name == "python")

    def stored_bytes(self) -> int:
        return sum(
            file.stat().st_size for file in self.folder.glob("registry/data/docker/registry/v2/blobs/*/*/*/data")
        )

    def measure(self, build: Callable[[], str], push: Callable[[], str]) -> Figures:
        """`build` returns the local tag, and `push` returns the manifest's URL."""
        before, start = self.stored_bytes(), time.monotonic()
        tag = build()
        built = time.monotonic()
        manifest_url = push()
        pushed = time.monotonic()
        accept = {"Accept": "application/vnd.docker.distribution.manifest.v2+json"}
        layers = requests.get(manifest_url, headers=accept, timeout=60).json()["layers"]
        figures = {
            "build_seconds": round(built - start, 1),
            "push_seconds": round(pushed - built, 1),
            "uploaded_bytes": self.stored_bytes() - before,
            "largest_layer_bytes": max(layer["size"] for layer in layers),
            "compressed_bytes": sum(layer["size"] for layer in layers),
            "unpacked_bytes": daemon.connect().inspect_image(tag)["Size"],
            "digest": manifest_url.rpartition("/")[2],
        }
        print(tag, figures, flush=True)
        return figures

    def ours(self, *options: str) -> Figures:
        common = [self.recipe.locks.cell.name, *options, "--json"]

        def push() -> str:
            (pushed,) = torchkiln("push", *common, "--registry", self.address, cwd=self.root).json()
            return f"http://{self.address}/v2/torchkiln/manifests/{pushed['digest']}"

        return self.measure(lambda: torchkiln("build", *common, cwd=self.root).json()[0]["tag"], push)

    def push_with_docker(self, image: str, tag: str) -> None:
        docker("tag", image, reference := f"{self.address}/torchkiln:{tag}").ok()
        try:
            docker("push", reference).ok()
        finally:
            docker("rmi", reference)

    def usual(self) -> Figures:
        wheels, context = self.folder / "wheels", self.folder / "usual"
        for folder in (wheels, context):
            folder.mkdir()
        for wheel in self.recipe.wheels:
            (wheels / wheel.filename).symlink_to(self.builder.store.path(wheel.sha256))
        name, data = runtime_wheel(self.root / "runtime")
        (wheels / name).write_bytes(data)
        (wheels / "index.html").write_text("".join(f'<a href="{file.name}">.</a>' for file in wheels.glob("*.whl")))
        (context / "requirements.txt").write_text("\n".join([*self.recipe.locks.wheels.pins, "torchkiln-runtime"]))
        (context / "Dockerfile").write_text(USUAL_DOCKERFILE.format(base=self.base.tag))

        def build() -> str:
            with serve(wheels) as site:
                options = ["--no-cache", "--network=host", f"--build-arg=WHEELS={site.url}/", f"--tag={USUAL}"]
                docker("build", *options, context).ok()
            return USUAL

        def push() -> str:
            self.push_with_docker(USUAL, "usual")
            return f"http://{self.address}/v2/torchkiln/manifests/usual"

        return self.measure(build, push)

    def changes(self, prefix: str = "") -> dict[str, Figures]:
        """Times torchkiln's cold build and two rebuilds, on the engine that DOCKER_HOST names."""
        with self.builder.build_lock():
            if steps := self.base.build_order(skip=lambda step: bool(daemon.inspect(step.tag))):
                run_steps(steps, self.base.tag, {}, self.recipe.locks.platform, self.builder.store)
        self.start_cold()
        base = LayerStack.starting_at(self.base.tag, self.recipe.locks.platform)
        Pusher(Crane(self.builder.tool("crane")), BlobCache(self.builder.store)).upload(
            base, f"{self.address}/torchkiln:base"
        )
        results = {f"{prefix}cold": self.ours()}
        source = self.root / "runtime/kiln/__init__.py"
        source.write_text((original := source.read_text()) + "# changed\n")
        results[f"{prefix}runtime changed"] = self.ours()
        # The second result replaces the first, so the figure is for a changed requirement and not a new one.
        for version in ("1.0", "1.1"):
            wheel = make_wheel(self.root / "vendor", "small", version)
            (self.root / "benchmark.txt").write_text(f"./vendor/{wheel.name}\n")
            results[f"{prefix}requirement changed"] = self.ours("--requirements", "benchmark.txt")
        source.write_text(original)
        return results

    def pull_and_train(self, digest: str, engine: Engine | None) -> None:
        """Removes the cell's layers from the engine first. The pulled image gets the cell's local tag."""
        lowest = daemon.connect().inspect_image(self.recipe.tag)["RootFS"]["Layers"][:3]
        for details in filter(None, map(daemon.inspect, daemon.connect().images(quiet=True))):
            if details["RootFS"]["Layers"][:3] == lowest:
                for name in details["RepoTags"] or [details["Id"]]:
                    daemon.remove(name)
        self.start_cold()
        with registry(self.folder / "registry", inside=engine.inside if engine else ()) as address:
            reference = f"{address}/torchkiln@{digest}"
            if engine:
                engine.pull(reference)
            else:
                docker("pull", reference).ok()
        docker("tag", reference, self.recipe.tag).ok()
        trained = docker("run", "--rm", "--network=none", reference, "train").ok()
        print(digest, next(line for line in (trained.out + trained.err).splitlines() if "done:" in line), flush=True)
        if not engine:
            docker("rmi", reference).ok()

    def run(self) -> dict[str, Figures]:
        results = {}
        for prefix, start in (("", None), ("containerd store, ", containerd_store), ("Podman, ", podman)):
            with _on(start) as engine:
                with registry(self.folder / "registry") as self.address:
                    results |= self.changes(prefix)
                    if not engine:
                        self.push_with_docker(self.base.tag, "usual-base")
                        results["usual"] = self.usual()
                        daemon.remove(USUAL)
                self.pull_and_train(results[f"{prefix}cold"]["digest"], engine)
            shutil.rmtree(self.folder / "registry")
        return results

    def start_cold(self) -> None:
        """Removes cached layers, which the engine would not unpack again and the builder would not compress again."""
        matrix, cell = self.builder.project.matrix, self.recipe.locks.cell
        for recipe in (self.builder.recipe(cell, flavor) for flavor in reversed(matrix.flavors)):
            above = [step.tag for step in recipe.final_step.build_order()[len(self.base.build_order()) :]]
            for tag in (recipe.tag, *reversed(above)):
                daemon.remove(tag)
        for image in daemon.connect().images(quiet=True):
            if any(
                entry["CreatedBy"] == HISTORY_PREFIX + next(iter(matrix.layers))
                for entry in daemon.connect().history(image)
            ):
                raise SystemExit(f"{image[:19]} may share layers with this cell and skew the timing. Remove it.")
        kept = daemon.connect().inspect_image(self.base.tag)["RootFS"]["Layers"]
        for blob in map(Blob, BlobCache(self.builder.store).folder.iterdir()):
            if blob.diff_id not in kept:
                blob.path.unlink()


@contextmanager
def _on(start: Callable[[], AbstractContextManager[Engine]] | None) -> Iterator[Engine | None]:
    with ExitStack() as stack:
        engine = stack.enter_context(start()) if start else None
        stack.enter_context(mock.patch.dict(os.environ, engine.env if engine else {}))
        for forget in (daemon.connect.cache_clear, daemon.engine.cache_clear):
            forget()
            stack.callback(forget)
        yield engine


def ratios(results: dict[str, Figures]) -> dict[str, float]:
    """Any change runs the usual image's one `pip install` again, so its cold figures are also those of a change."""

    def seconds(name: str) -> float:
        return float(results[name]["build_seconds"] + results[name]["push_seconds"])

    found = {key: results["cold"][key] / results["usual"][key] for key in ("unpacked_bytes", "largest_layer_bytes")}
    for name in (name for name in results if name != "usual"):
        found[f"{name}: time"] = seconds(name) / seconds("usual")
        found[f"{name}: bytes"] = results[name]["uploaded_bytes"] / results["usual"]["uploaded_bytes"]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cell", nargs="?", help="the cell to build (default: the default cell)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to this file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), arguments.cell)
        try:
            results = bench.run()
            report = json.dumps({"results": results, "ratios": ratios(results)}, indent=2)
            print(report, flush=True)
            if arguments.json:
                arguments.json.write_text(report)
        finally:
            for image in (USUAL, f"{bench.recipe.tag}-benchmark"):
                daemon.remove(image)


if __name__ == "__main__":
    main()
