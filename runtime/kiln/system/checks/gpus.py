"""The GPU checks, in order: compatibility takes no time, so it comes before the forward and backward pass."""

from collections.abc import Sequence
from importlib import metadata

from kiln.errors import InputError
from kiln.system.checks import cached_results, gpu_compute
from kiln.system.checks.compatibility import check_compatibility
from kiln.system.checks.finding import Finding, errors
from kiln.system.machine import Machine
from kiln.system.manifest import Build, Manifest, load_manifest


def check_gpus(machine: Machine, indexes: Sequence[int], *, again: bool = False) -> list[Finding]:
    """GPUs that passed earlier in this container are skipped, unless `again`."""
    findings = []
    try:
        manifest = load_manifest()
    except InputError as error:
        manifest = None
        findings.append(Finding("manifest", "warning", error.cause, error.fix))

    def fit(build: Build) -> Finding:
        driver = None if machine.has_compat_driver else machine.driver
        return check_compatibility(
            build, [machine.gpus[i] for i in indexes], driver, manifest.cells if manifest else ()
        )

    if manifest and _describes_installed_torch(manifest):
        findings.append(fit(manifest.build))
    untried = [index for index in indexes if again or not cached_results.has_passed(machine, index)]
    if errors(findings) or not untried:
        return findings

    build, outcomes = gpu_compute.run_pass([f"cuda:{index}" for index in untried])
    passes = []
    for index, outcome in zip(untried, outcomes, strict=True):
        passes.append(gpu_compute.check_pass(f"cuda:{index} ({machine.gpus[index].name})", outcome, machine))
        if passes[-1].level == "ok":
            cached_results.record_pass(machine, index)
        if outcome.has_expandable_segments:
            cached_results.record_expandable_segments(machine, index)
    # An incompatibility explains a failure better than CUDA's error. A pass that works overrules it: PTX may run.
    if errors(passes) and build and (incompatible := fit(build)).level == "error":
        return [*findings, incompatible]
    return [*findings, *passes]


def _describes_installed_torch(manifest: Manifest) -> bool:
    """Someone may have installed another torch over the image's."""
    try:
        version, _, variant = metadata.version("torch").partition("+")
    except metadata.PackageNotFoundError:
        return True
    own_variant = "cu" + manifest.build.cuda.replace(".", "")
    return version == manifest.build.torch.partition("+")[0] and variant in {"", own_variant}
