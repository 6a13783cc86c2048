import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.system.checks.gpu import check_compatibility
from kiln.system.environment import Build, parse_version
from tests.runtime.system.checks.support import CELLS, gpu

BUILDS = [
    Build(
        **{key: cell[key] for key in ("image", "torch", "cuda", "min_driver")},
        architectures=tuple(map(parse_version, cell["architectures"])),
    )
    for cell in CELLS
]
DEFAULT = BUILDS[0]
# GPU, capability, and the CUDA versions of the cells that have kernels for it.
GPUS = [
    ("V100", (7, 0), "12.8 12.1 11.7 10.2"),
    ("T4", (7, 5), "13.0 12.8 12.1 11.7 10.2"),
    ("2080 Ti", (7, 5), "13.0 12.8 12.1 11.7 10.2"),
    ("A100", (8, 0), "13.0 12.8 12.1 11.7"),
    ("A800", (8, 0), "13.0 12.8 12.1 11.7"),
    ("3090", (8, 6), "13.0 12.8 12.1 11.7"),
    ("4090", (8, 9), "13.0 12.8 12.1 11.7"),
    ("L20", (8, 9), "13.0 12.8 12.1 11.7"),
    ("L40", (8, 9), "13.0 12.8 12.1 11.7"),
    ("H100", (9, 0), "13.0 12.8 12.1"),
    ("H800", (9, 0), "13.0 12.8 12.1"),
    ("H20", (9, 0), "13.0 12.8 12.1"),
    ("B200", (10, 0), "13.0 12.8"),
    ("5090", (12, 0), "13.0 12.8"),
]


@pytest.mark.parametrize(("name", "capability", "fitting"), GPUS)
def test_every_gpu_against_every_cell(name, capability, fitting):
    findings = {
        build.cuda: check_compatibility(build, [gpu(name, capability)], "580.65.06", BUILDS) for build in BUILDS
    }
    assert [cuda for cuda, finding in findings.items() if finding.level == "ok"] == fitting.split()
    for finding in findings.values():
        if finding.level != "ok":
            assert name in finding.cause
            assert finding.fix.endswith(f"-cuda{fitting.split()[0]}-runtime.")


def test_an_old_driver():
    assert str(check_compatibility(DEFAULT, [gpu()], "535.104", BUILDS)) == (
        "error: this image cannot use the RTX 3090: "
        "CUDA 13.0 needs driver 580 or later, and this machine has 535.104.\n"
        "fix:   use torchkiln:2.10.0-cuda12.8-runtime, or upgrade the driver."
    )


@pytest.mark.parametrize(
    ("driver", "level"),
    [("525.60.13", "ok"), ("525.60.11", "error"), ("525.105.17", "ok"), ("1000.1", "ok"), ("r36", "ok"), (None, "ok")],
)
def test_drivers_compare_as_numbers(driver, level):
    assert check_compatibility(BUILDS[1], [gpu()], driver).level == level


@pytest.mark.parametrize(
    ("build", "capabilities", "driver", "fix"),
    [
        (DEFAULT, [(8, 6)], "470.82", "use torchkiln:1.13.1-cuda11.7-runtime, or upgrade"),
        (DEFAULT, [(9, 0), (6, 1)], "580.1", "use torchkiln:2.4.1-cuda12.1-runtime."),
        (DEFAULT, [(9, 0)], "470.82", "upgrade the driver, or use a torch built for an older CUDA"),
        (BUILDS[3], [(9, 0)], "470.82", "upgrade the driver to 580 or later, and use torchkiln:2.14.1"),
        (DEFAULT, [(12, 0), (6, 1)], "580.1", "select GPUs of one architecture"),
        (DEFAULT, [(3, 5)], "470.82", "use a torch built for compute capability 3.5"),
    ],
)
def test_the_fix(build, capabilities, driver, fix):
    assert check_compatibility(build, [gpu(capability=each) for each in capabilities], driver, BUILDS).fix.startswith(
        fix
    )


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from(BUILDS), st.lists(st.sampled_from(GPUS), min_size=1, max_size=3), st.integers(430, 600))
def test_the_image_that_is_advised_is_the_first_that_passes(build, rows, major):
    gpus, driver = [gpu(name, capability) for name, capability, _ in rows], f"{major}.90.07"
    finding = check_compatibility(build, gpus, driver, BUILDS)
    passing = [other.image for other in BUILDS if check_compatibility(other, gpus, driver).level == "ok"]
    if finding.level == "error" and passing:
        assert finding.fix.startswith(f"use {passing[0]}")
    else:
        assert not finding.fix.startswith("use torchkiln:")
