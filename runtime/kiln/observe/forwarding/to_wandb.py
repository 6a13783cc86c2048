"""Logs to Weights & Biases. Runs in the forwarder's process."""

import os
from pathlib import Path
from typing import Any

from kiln.observe.event_log import Record
from kiln.observe.forwarding.follow import follow, say, scalars_of
from kiln.run_files import without_data

_SECONDS_TO_CONNECT = 60
# They would describe the forwarder, not the run; and the machine's details include its command line.
_NOTHING_ELSE: dict[str, Any] = dict.fromkeys(
    ("x_disable_stats", "x_disable_meta", "x_disable_machine_info", "disable_git", "disable_code", "silent"), True
) | {"x_save_requirements": False, "symlink": False, "console": "off", "sagemaker_disable": True}


def forward(events: str, offset: int, home: str, identity: dict[str, Any], has_work: bool) -> None:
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
        settings = wandb.Settings(**_NOTHING_ELSE, init_timeout=_SECONDS_TO_CONNECT, **options)
        return wandb.init(**identity, dir=home.parent, resume="allow", settings=settings)

    say(connecting=os.environ.get("WANDB_MODE", "online") == "online")
    try:
        return init()
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        fix = f"check WANDB_API_KEY and the network. To upload it later: wandb sync --append {home}/offline-run-*"
        say(cause=f"cannot start the W&B run, so it is logged offline: {reason}.", fix=fix)
        wandb.teardown()
        os.environ["WANDB_MODE"] = "offline"
        return init(mode="offline")
    finally:
        say(connecting=False)
