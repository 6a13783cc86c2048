"""Removes or strips the files that the matrix names, and keeps each package's RECORD true."""

from __future__ import annotations

import base64
import csv
import hashlib
import subprocess
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any


def slim(site: Path, rules: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """What was done, file by file."""
    done = []
    for record in sorted(site.glob("*.dist-info/RECORD")):
        with record.open(newline="") as file:
            rows = list(csv.reader(file))
        kept = []
        for row in rows:
            rule = next((rule for rule in rules if any(fnmatchcase(row[0], files) for files in rule["files"])), None)
            if rule is None:
                kept.append(row)
                continue
            path, saved = site / row[0], (site / row[0]).stat().st_size
            if rule["action"] == "remove":
                path.unlink()
            else:
                subprocess.run(["strip", "--strip-debug", path], check=True)
                data = path.read_bytes()
                digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
                kept.append([row[0], f"sha256={digest}", str(len(data))])
                saved -= len(data)
            done.append({"file": row[0], "action": rule["action"], "bytes": saved, "why": rule["why"]})
        if kept != rows:
            with record.open("w", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows(kept)
    return done
