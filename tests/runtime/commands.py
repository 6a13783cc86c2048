"""Runs `kiln` as a user would."""

import json
import sys

from tests.runtime.training import run_to_end

KILN = [sys.executable, "-m", "kiln"]


def kiln(*arguments, cwd, status=0, typed="", **variables):
    variables = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | variables
    result = run_to_end([*KILN, *map(str, arguments)], cwd=cwd, typed=typed, **variables)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def kiln_json(*arguments, **options):
    return json.loads(kiln(*arguments, "--json", **options).stdout)
