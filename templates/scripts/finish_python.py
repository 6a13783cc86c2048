"""Takes the build's paths and times out of a fresh /out/opt/conda, leaving it usable by conda and mamba."""

import json
import shutil
import sys

from finishing import OUT, compile_bytecode, normalise

PREFIX = OUT / "opt/conda"
BUILD_PATHS = ("url", "extracted_package_dir", "package_tarball_full_path", "link")


def main() -> None:
    meta = PREFIX / "conda-meta"
    for file in meta.glob("*.json"):
        record = {key: value for key, value in json.loads(file.read_text()).items() if key not in BUILD_PATHS}
        file.write_text(json.dumps({**record, "channel": "conda-forge"}, sort_keys=True))
    (meta / "history").write_text("")
    # Every wheel in the image is built for this Python.
    (meta / "pinned").write_text(f"python {sys.version_info.major}.{sys.version_info.minor}.*\n")
    # The packages' own bytecode goes by file times, which are about to change.
    for cache in list(PREFIX.rglob("__pycache__")):
        shutil.rmtree(cache)
    compile_bytecode(PREFIX.rglob("*.py"), checked=False)
    normalise()


if __name__ == "__main__":
    main()
