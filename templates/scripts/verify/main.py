"""Runs the checks that are named, inside an image, and prints what they found as JSON."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

import contents
import working
from outcome import Failed, Skipped

CHECKS = {
    "files": contents.files,
    "system": contents.system,
    "pip": working.pip_check,
    "imports": working.imports,
    "architectures": working.architectures,
    "transformers": working.transformers_model,
    "triton": working.triton_kernel,
    "nvcc": working.nvcc,
    "train": working.train,
}


def main() -> None:
    expected = json.loads(Path(__file__).with_name("expected.json").read_text())
    expected["manifest"] = json.loads(Path("/etc/torchkiln/image.json").read_text())
    # Libraries print, and the report must be alone on standard output.
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    findings = []
    for name in sys.argv[1:]:
        try:
            result, detail = "ok", CHECKS[name](expected)
        except Skipped as reason:
            result, detail = "skipped", str(reason)
        except Exception as error:
            result, detail = "failed", str(error) if isinstance(error, Failed) else f"{type(error).__name__}: {error}"
        findings.append({"check": name, "result": result, "detail": detail.strip()[-1000:]})
    with report:
        json.dump(findings, report)


if __name__ == "__main__":
    main()
