"""Reads buckets and local sync states of format 1 as those of format 2.

Format 1 had two layouts: `run-NNNN/step-…/save.json` for built-in runs, and `folder-NNNN/` for commands and studies.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kiln.run_files import COMMAND, FRESH, STUDY, SYNC
from kiln.rundir.records import RunRecord

Document = dict[str, Any]

OLD_PREFIX = "run-"
_STAGES = ("saved", "validated", "ended", "done")
_RUN_SAVE = re.compile(rf"{OLD_PREFIX}(\d+)/step-(\d+)-({'|'.join(_STAGES)})-[\w-]+/save\.json")


def old_saves(keys: Iterable[str]) -> Iterator[tuple[int, int, str, str]]:
    """The fields of each `Save`. Their numbers are negative, so that any save of a later format is newer."""
    for found in filter(None, map(_RUN_SAVE.fullmatch, keys)):
        yield int(found[1]), int(found[2]) * len(_STAGES) + _STAGES.index(found[3]) - 2**60, "", found[0]


def current_manifest(key: str, document: Document, read: Callable[[str], bytes]) -> Document:
    if document["format"] != 1:
        return document
    origin = {"origin": int(key.partition("/")[0].rpartition("-")[2])}
    if found := _RUN_SAVE.fullmatch(key):
        files = {path: file | {"size": file["bytes"], "mtime_ns": 0} for path, file in document["files"].items()}
        facts = {"kind": "run", "identity": document["facts"], "step": int(found[2]), "finished": found[3] == "done"}
        return {"format": 1, "files": files, "unfinished": {}} | facts | origin
    name = COMMAND if document["kind"] == "command" else STUDY
    record = json.loads(read(document["files"][name]["key"])) if name in document["files"] else {}
    identity = {"command": record.get("command")} if name == COMMAND else {}
    is_finished = (record.get("summary") or record).get("status") == "done"
    return _folder_manifest(document) | origin | {"identity": identity, "finished": is_finished}


def current_state(record: RunRecord, document: Document) -> Document:
    """`document` is .sync/files.json. A built-in run had only its sync.json."""
    if "base" in document:
        return document
    if document:
        base = _folder_manifest(document) | {"identity": record.identity(), "finished": record.is_finished()}
    else:
        document, identity = record.folder.read(SYNC), record.identity()
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]
        base = _folder_manifest({"kind": "run", "files": {}, "unfinished": {}})
        base |= {"identity": identity if document["identity"] == digest else {}, "finished": False}
    base["origin"] = document["generation"]
    state = {name: document[name] for name in ("address", "generation")}
    return state | {"base": base, "seen": document.get("seen", OLD_PREFIX), "fresh": record.folder.read(FRESH)}


def lists_every_upload(state_format: int) -> bool:
    """In format 1, a file that the local state does not list may still be in the bucket."""
    return state_format > 1


def _folder_manifest(document: Document) -> Document:
    def converted(entry: Document) -> Document:
        return {name: value for name, value in entry.items() if name != "is_executable"} | {
            "mode": 0o755 if entry["is_executable"] else None,
            **({"size": 0, "mtime_ns": 0} if entry["link"] else {}),
        }

    lists = {name: {path: converted(each) for path, each in document[name].items()} for name in ("files", "unfinished")}
    return {"format": 1, "kind": document["kind"], "step": None} | lists
