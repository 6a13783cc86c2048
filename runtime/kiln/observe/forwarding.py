"""Sends events to TensorBoard, W&B or a webhook, from a process of its own, so that they cannot stall the run."""

import base64
import json
import math
import os
import queue
import signal
import sys
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote, unquote, urlsplit

from kiln.files import lock_file
from kiln.observe.events import Ended, Event, Record, Tail, Warned, parsed
from kiln.run_files import SENT, TENSORBOARD_SUFFIX, without_data
from kiln.signals import ignore_stop_signals
from kiln.system import isolation

_POLL_SECONDS = 1.0
_SECONDS_AS_AN_ORPHAN = 120
_NICENESS = 10

_SECONDS_TO_FINISH, _SECONDS_WHEN_STOPPED, _SECONDS_TO_CONNECT = 15, 3, 5

_WANDB_CONNECT_SECONDS = 60
# They would describe the forwarder, not the run; and the machine's details include its command line.
_NOTHING_ELSE: dict[str, Any] = dict.fromkeys(
    ("x_disable_stats", "x_disable_meta", "x_disable_machine_info", "disable_git", "disable_code", "silent"), True
) | {"x_save_requirements": False, "symlink": False, "console": "off", "sagemaker_disable": True}

_PAUSES = (2, 10, 30)
_TIMEOUT_SECONDS = 15
_MOST_BYTES = 1800
"""Discord's limit is 2,000 characters, and WeCom's 2,048 bytes."""


class Outlet(Protocol):
    first_step: int
    """The first step of earlier attempts that it has not received."""

    def send(self, record: Record) -> None: ...

    def flush(self) -> None: ...

    def finish(self) -> None: ...


def send_to_parent(**message: object) -> None:
    with suppress(OSError):  # the run is gone
        os.write(1, f"\n{json.dumps(message)}\n".encode())


def follow(name: str, events: Path, offset: int, home: Path, open_outlet: Callable[[int], Outlet]) -> None:
    """This attempt's events begin at `offset`. `open_outlet` is given the last step that was ever sent."""
    os.nice(_NICENESS)
    ignore_stop_signals()
    orphan = _ParentWatch(events)
    try:
        home.mkdir(exist_ok=True)
        with (home / SENT).open("a+") as mark:
            with suppress(OSError):
                lock_file(mark, wait=True)  # a killed attempt's forwarder may still be running
            mark.seek(0)
            sent = int(mark.read() or 0)
            outlet = open_outlet(sent)
            for records in _rounds(Tail(events), offset, outlet.first_step, orphan):
                for record in records:
                    outlet.send(record)
                    sent = record["step"] if record["event"] == "step" else sent
                outlet.flush()
                mark.truncate(0)
                print(sent, end="", file=mark, flush=True)
            outlet.finish()
    except Exception as error:
        fix = "training continues; run the same command again to send what is missing."
        send_to_parent(
            cause=f"{name} failed, and is off for the rest of the run: {type(error).__name__}: {error}", fix=fix
        )


class _ParentWatch:
    def __init__(self, events: Path) -> None:
        self.began, self.events_bytes = threading.Event(), math.inf
        self._events = events
        threading.Thread(target=self._wait, daemon=True).start()

    def _wait(self) -> None:
        while os.read(sys.stdin.fileno(), 1):
            pass
        with suppress(OSError):
            self.events_bytes = self._events.stat().st_size  # later events belong to the next attempt
        signal.alarm(_SECONDS_AS_AN_ORPHAN)
        self.began.set()


def _rounds(tail: Tail, offset: int, first_step: int, orphan: _ParentWatch) -> Iterator[Iterator[Record]]:
    earlier = parsed(tail.lines(offset))
    yield (each for each in earlier if each["event"] in ("step", "validation") and each["step"] >= first_step)
    while not orphan.began.wait(_POLL_SECONDS):
        yield parsed(tail.lines(orphan.events_bytes))
    yield parsed(tail.lines(orphan.events_bytes))


def scalars_of(record: Record) -> dict[str, float]:
    """An event's values, keyed by the tags that TensorBoard and W&B show."""
    match record["event"]:
        case "step":
            found = {f"train/{name}": record[name] for name in ("loss", "lr", "data_wait_seconds")}
        case "metrics":
            found = {f"train/{name}": value for name, value in record["metrics"].items()}
        case "validation":
            found = {f"val/{name}": value for name, value in record["metrics"].items()}
        case "resources":
            found = {f"system/{name}": record[name] for name in ("memory_bytes", "allocated_bytes", "reserved_bytes")}
            for gpu in record["cards"]:
                found |= {f"system/gpu{gpu['index']}_{name}": gpu[name] for name in ("utilization", "power_watts")}
        case _:
            return {}
    return {name: value for name, value in found.items() if value is not None}


class Forwarder:
    def __init__(
        self, emit: Callable[[Event], None], name: str, function: str, events: Path, *arguments: object
    ) -> None:
        self._emit, self._name = emit, name
        self._warnings: queue.SimpleQueue[Warned] = queue.SimpleQueue()
        self._patience, self._connecting_since = _SECONDS_WHEN_STOPPED, 0.0
        self._child = isolation.start(function, str(events), events.stat().st_size, *arguments)
        self._listener = threading.Thread(target=self._listen, name=f"kiln-{name}", daemon=True)
        self._listener.start()

    def handle(self, event: Event) -> None:
        if isinstance(event, Ended):
            # A stop signal is usually followed by SIGKILL soon.
            self._patience = _SECONDS_WHEN_STOPPED if event.summary["status"] == "stopped" else _SECONDS_TO_FINISH
        elif not self._warnings.empty():
            self._emit(self._warnings.get())

    def close(self) -> None:
        assert self._child.stdin
        self._child.stdin.close()
        deadline = time.monotonic() + self._patience
        while self._listener.is_alive() and time.monotonic() < deadline and not self._is_unanswered():
            self._listener.join(0.05)
        while not self._warnings.empty():
            self._emit(self._warnings.get())
        if self._listener.is_alive():
            fix = "it keeps sending for two minutes, if the container runs; run the same command to send the rest."
            self._emit(Warned(cause=f"{self._name} has not received the whole run yet.", fix=fix))

    def _is_unanswered(self) -> bool:
        return 0 < self._connecting_since < time.monotonic() - _SECONDS_TO_CONNECT

    def _listen(self) -> None:
        assert self._child.stdout
        with self._child.stdout:
            for line in self._child.stdout:
                with suppress(ValueError, TypeError, KeyError):  # the library's own output
                    message = json.loads(line)
                    if "connecting" in message:
                        self._connecting_since = time.monotonic() if message["connecting"] else 0.0
                    else:
                        self._warnings.put(Warned(cause=message["cause"], fix=message["fix"]))
        self._child.wait()


def to_tensorboard(events: str, offset: int, home: str, resumed_step: int) -> None:
    # The steps after the checkpoint are repeated, and the last one sent may lack its validation.
    follow(
        "TensorBoard", Path(events), offset, Path(home), lambda sent: _TensorBoard(home, min(resumed_step + 1, sent))
    )


class _TensorBoard:
    def __init__(self, home: str, first_step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.first_step, self._event = first_step, event_pb2.Event
        self._writer = EventFileWriter(home, filename_suffix=TENSORBOARD_SUFFIX)
        # It tells a reader to forget the earlier files' steps from here on.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.add_event(self._event(wall_time=time.time(), step=first_step, session_log=restart))

    def send(self, record: Record) -> None:
        if scalars := scalars_of(record):
            event = self._event(wall_time=record["time"], step=record["step"])
            for tag, value in scalars.items():
                event.summary.value.add(tag=tag, simple_value=value)
            self._writer.add_event(event)

    def flush(self) -> None:
        self._writer.flush()

    def finish(self) -> None:
        self._writer.close()


def to_wandb(events: str, offset: int, home: str, identity: dict[str, Any], has_work: bool) -> None:
    """`identity` holds `wandb.init`'s arguments. A finished run has no work, and only catches up."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    follow("W&B", Path(events), offset, Path(home), lambda sent: _Run(Path(home), identity, sent, has_work))


class _Run:
    def __init__(self, home: Path, identity: dict[str, Any], sent: int, has_work: bool) -> None:
        self._run = _opened(home, identity)
        # W&B's history cannot be rewound, so repeated steps keep their first values.
        self.first_step = max(sent + 1, self._run.step)
        self._status = "killed" if has_work else "done"

    def send(self, record: Record) -> None:
        if record["event"] == "end":
            summary = record["summary"]
            self._status = summary["status"]
            self._run.summary.update({name: value for name, value in without_data(summary).items() if name != "plan"})
            if self._status == "failed":
                self._alert(summary["error"])
        elif (scalars := scalars_of(record)) and record["step"] >= self.first_step - (record["event"] != "step"):
            self._run.log(scalars, step=max(record["step"], self.first_step))

    def flush(self) -> None:
        """wandb's own process does the flushing."""

    def finish(self) -> None:
        if self._status == "killed":
            self._alert("its process was killed; run the same command to resume from the last checkpoint.")
        if self._status == "stopped":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(self._status != "done"))

    def _alert(self, cause: str) -> None:
        self._run.alert(title="Training failed", text=f"{self._run.name}: {cause}"[:4000], level="ERROR")


def _opened(home: Path, identity: dict[str, Any]) -> Any:
    import wandb

    def init(**options: Any) -> Any:
        settings = wandb.Settings(**_NOTHING_ELSE, init_timeout=_WANDB_CONNECT_SECONDS, **options)
        return wandb.init(**identity, dir=home.parent, resume="allow", settings=settings)

    send_to_parent(connecting=os.environ.get("WANDB_MODE", "online") == "online")
    try:
        return init()
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        fix = f"check WANDB_API_KEY and the network. To upload it later: wandb sync --append {home}/offline-run-*"
        send_to_parent(cause=f"cannot start the W&B run, so it is logged offline: {reason}.", fix=fix)
        wandb.teardown()
        os.environ["WANDB_MODE"] = "offline"
        return init(mode="offline")
    finally:
        send_to_parent(connecting=False)


def to_webhook() -> None:
    """Reads from standard input the URL, the message to post after a kill and, if the run survives, the real one."""
    ignore_stop_signals()
    url, *messages = map(json.loads, sys.stdin)
    for pause in (0, *_PAUSES):
        time.sleep(pause)
        failure = _post(url, messages[-1])
        send_to_parent(failure=failure)
        if not failure:
            return


def body_for(host: str, message: dict[str, Any]) -> dict[str, Any]:
    """The payload in each chat service's format, escaped so that the text cannot become a mention or a link."""
    text = message["text"].encode(errors="replace")[:_MOST_BYTES].decode(errors="ignore")

    def is_at(*domains: str) -> bool:
        return any(f".{host}".endswith(f".{domain}") for domain in domains)

    if is_at("dingtalk.com", "weixin.qq.com"):
        return {"msgtype": "text", "text": {"content": text}}
    if is_at("feishu.cn", "larksuite.com"):
        return {"msg_type": "text", "content": {"text": text.replace("<at", "< at")}}
    if is_at("discord.com", "discordapp.com"):
        return {"content": text, "allowed_mentions": {"parse": []}}
    if is_at("slack.com"):
        return {"text": text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")}
    return message


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow a redirect with a GET, and lose the message."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


def _post(url: str, message: dict[str, Any]) -> str | None:
    """Returns the failure, if any. It never includes the URL, which is a secret."""
    parts = urlsplit(url)
    login, _, place = parts.netloc.rpartition("@")
    headers = {"Content-Type": "application/json", "User-Agent": "torchkiln"}
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
    target = parts._replace(netloc=place, path=quote(parts.path, "%/:@"), query=quote(parts.query, "%&=+/:@,"))
    request = urllib.request.Request(
        target.geturl(), json.dumps(body_for(parts.hostname or "", message)).encode(), headers
    )
    try:
        with urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS) as reply:
            return _refusal_in(reply.read(4096))
    except urllib.error.HTTPError as error:
        return f"it returned HTTP {error.code}"
    except Exception as error:
        reason = getattr(error, "reason", error)
        return getattr(reason, "strerror", None) or type(reason).__name__


def _refusal_in(reply: bytes) -> str | None:
    """DingTalk, WeCom and Feishu report errors with HTTP 200."""
    with suppress(ValueError, AttributeError):
        answer = json.loads(reply)
        if (code := answer.get("errcode") or answer.get("code")) not in (None, 0, 200):
            return f"it returned error {code}"
    return None
