"""Reads the buckets and the sync state of format 1. Nothing is added to such a generation, or deleted from it."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kiln.run_files import COMMAND, FRESH, STUDY, SYNC
from kiln.rundir.records import RunRecord

RUNS = "run-"
"""Runs of `train`'s own loop had a layout of their own."""
_STAGES = ("saved", "validated", "ended", "done")
_SAVE_OF_A_RUN = re.compile(rf"{RUNS}(\d+)/step-(\d+)-({'|'.join(_STAGES)})-[\w-]+/save\.json")

Document = dict[str, Any]


def saves_of_runs(keys: Iterable[str]) -> Iterator[tuple[int, int, str, str]]:
    """Their numbers are negative, so that any save of a later format is newer."""
    for found in filter(None, map(_SAVE_OF_A_RUN.fullmatch, keys)):
        yield int(found[1]), int(found[2]) * len(_STAGES) + _STAGES.index(found[3]) - 2**60, "", found[0]


def as_manifest(key: str, document: Document, read: Callable[[str], Document]) -> Document:
    origin = {"origin": int(key.partition("/")[0].rpartition("-")[2])}
    if found := _SAVE_OF_A_RUN.fullmatch(key):
        files = {path: file | {"size": file["bytes"], "mtime_ns": 0} for path, file in document["files"].items()}
        facts = {"kind": "run", "identity": document["facts"], "step": int(found[2]), "finished": found[3] == "done"}
        return {"format": 1, "files": files, "unfinished": {}} | facts | origin
    name = COMMAND if document["kind"] == "command" else STUDY
    record = read(document["files"][name]["key"]) if name in document["files"] else {}
    identity = {"command": record.get("command")} if name == COMMAND else {}
    is_finished = (record.get("summary") or record).get("status") == "done"
    return _of_a_folder(document) | origin | {"identity": identity, "finished": is_finished}


def as_state(record: RunRecord, document: Document) -> Document:
    """`document` is the state of a command or a study. A run had only its sync.json."""
    if document:
        base = _of_a_folder(document) | {"identity": record.identity(), "finished": record.is_finished()}
    else:
        document, identity = record.folder.read(SYNC), record.identity()
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
        base = _of_a_folder({"kind": "run", "files": {}, "unfinished": {}})
        base |= {"identity": identity if document["identity"] == digest else {}, "finished": False}
    base["origin"] = document["generation"]
    state = {name: document[name] for name in ("address", "generation")}
    return state | {"base": base, "seen": document.get("seen", RUNS), "fresh": record.folder.read(FRESH)}


def _of_a_folder(document: Document) -> Document:
    def converted(entry: Document) -> Document:
        return {name: value for name, value in entry.items() if name != "is_executable"} | {
            "mode": 0o755 if entry["is_executable"] else None,
            **({"size": 0, "mtime_ns": 0} if entry["link"] else {}),
        }

    lists = {name: {path: converted(each) for path, each in document[name].items()} for name in ("files", "unfinished")}
    return {"format": 1, "kind": document["kind"], "step": None} | lists
