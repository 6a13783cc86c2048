"""Runs `kiln` as a user would."""

import json
import subprocess
import sys

from tests.runtime.training import environment

KILN = [sys.executable, "-m", "kiln"]


def kiln(*arguments, cwd, status=0, typed="", **variables):
    environ = environment(**{"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | variables)
    command = [*KILN, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environ, input=typed, capture_output=True, text=True, timeout=500)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def kiln_json(*arguments, **options):
    return json.loads(kiln(*arguments, "--json", **options).stdout)
