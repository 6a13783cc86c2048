"""--sync against `rclone copy`, with SeaweedFS on loopback: `python -m benchmarks.sync small|large|scan`.

small  100,000 files of 1 to 8 KB. large  One file of 10 GB. Each time is that of the whole command.
scan   The time of one pass over 500 and over 5,000 checkpoint folders. It needs no bucket.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import run
from kiln.rundir.folder import Attempts, write_command
from kiln.rundir.records import CommandRecord
from tests.support.s3 import KEY, KEYS, SECRET, client, running_server


def write_files(folder: Path, what: str, scale: float) -> None:
    rng = random.Random(0)
    folder.mkdir()
    if what == "large":
        with (folder / "model.bin").open("wb") as file:
            file.writelines(os.urandom(10**7) for _ in range(int(1000 * scale)))
        return
    for number in range(int(100_000 * scale)):
        (folder / f"{number // 1000}").mkdir(exist_ok=True)
        (folder / f"{number // 1000}/{number}.png").write_bytes(rng.randbytes(rng.randint(1000, 8000)))


def against_rclone(folder: Path, what: str, scale: float, rclone: str) -> dict:
    write_files(folder / "files", what, scale)
    os.environ.pop("AWS_CA_BUNDLE", None)  # rclone refuses it with a plain HTTP endpoint
    seconds = {}
    for name in ("rclone", "torchkiln"):
        os.sync()
        with tempfile.TemporaryDirectory(dir=folder) as server, running_server(Path(server)) as port:
            url = f"http://127.0.0.1:{port}"
            time.sleep(25)  # a new server cannot add volumes in its first 20 s
            client(url).pipe({f"tests/warm-up/{number}": bytes(2**20) for number in range(64)})
            remote = f":s3,provider=SeaweedFS,endpoint='{url}',access_key_id={KEY},secret_access_key={SECRET}:tests/run"
            # The command's only work is to give every file a new ctime, as if it had written it.
            script = 'mv files "$KILN_OUT/files"; chmod -R u+w "$KILN_OUT/files"'
            ours = [
                sys.executable,
                "-m",
                "kiln",
                "train",
                "--out=run",
                "--sync=s3://tests/run",
                "--",
                "sh",
                "-c",
                script,
            ]
            command = [rclone, "--config=/dev/null", "copy", "files", remote] if name == "rclone" else ours
            result = run(command, cwd=folder, AWS_ENDPOINT_URL=url, **KEYS)
            source = folder / ("files" if name == "rclone" else "run/files")
            assert client(url).du("tests/run") >= sum(path.stat().st_size for path in source.rglob("*.*"))
            seconds[name] = round(result.seconds, 1)
    return {"seconds": seconds, "ratio": round(seconds["torchkiln"] / seconds["rclone"], 2)}


def scan(folder: Path) -> dict:
    seconds = {}
    for count in (500, 5000):
        (record := CommandRecord(folder / str(count))).path.mkdir()
        Attempts(since=0).started(record.folder).write(record.folder)
        write_command(record.folder, {"command": [], "settings": {}})
        for step in range(count):
            (record.path / f"step_{step}").mkdir()
            (record.path / f"step_{step}/model.npy").write_bytes(b"1")
        time.sleep(1)
        began = time.perf_counter()
        complete = record.complete_files(set(files := record.files()), files, {}, is_over=False)
        seconds[count] = round(time.perf_counter() - began, 3)
        assert len(complete) > count * 0.9
    return {"seconds": seconds, "ratio": round(seconds[5000] / seconds[500], 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["small", "large", "scan"])
    parser.add_argument("--scale", type=float, default=1, help="a share of the files or of the size")
    parser.add_argument("--rclone", default="rclone", metavar="PROGRAM")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        report = (
            scan(folder)
            if options.what == "scan"
            else against_rclone(folder, options.what, options.scale, options.rclone)
        )
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
