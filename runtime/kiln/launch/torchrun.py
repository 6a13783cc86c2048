"""Runs torchrun, and exits with a failed rank's status instead of a traceback: `OPTION… -- PROGRAM ARGUMENT…`."""

import logging
import os
import signal
import sys

from kiln.launch.processes import die_with_parent, kill_ranks_with_parent
from kiln.utils.signals import STOP_SIGNALS, shell_status


def _ignore(signum: int, frame: object) -> None:
    """Unlike SIG_IGN, a handler is not inherited by the ranks."""


def main() -> int:
    die_with_parent()
    # A signal sent to the whole job is meant for the ranks. torchrun would die of it, or kill them 30 s later.
    for number in STOP_SIGNALS:
        signal.signal(number, _ignore)
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import api
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    api._terminate_process_handler = _ignore
    logging.disable(logging.ERROR)
    divide = sys.argv.index("--")
    options = run.parse_args([*sys.argv[1:divide], sys.argv[divide + 1]])
    # torchrun's parser would consume some of the script's arguments, and it expands $local_rank.
    options.training_script_args = [argument.replace("$", "$$") for argument in sys.argv[divide + 2 :]]
    if not options.module:
        options.no_python = True  # a Python script comes with its interpreter
        kill_ranks_with_parent()
    try:
        run.run(options)
    except ChildFailedError as error:
        status = error.get_first_failure()[1].exitcode
        return shell_status(status)
    except (RuntimeError, OSError) as error:
        print(f"torchrun: {str(error).strip().splitlines()[0]}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main())  # its store's threads may wait for peers that are gone
