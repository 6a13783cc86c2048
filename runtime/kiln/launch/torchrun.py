"""torchrun, with a failed rank's own exit status in place of a traceback: `OPTION… -- SCRIPT ARGUMENT…`."""

import logging
import os
import signal
import sys

from kiln.launch.processes import die_with_parent, take_ranks_along
from kiln.utils.signals import STOP_SIGNALS, shell_status


def _ignore(signum: int, frame: object) -> None:
    """Unlike SIG_IGN, a handler does not pass to the ranks."""


def main() -> int:
    die_with_parent()
    # A signal to every process of the job is for the ranks. torchrun would die of it, or kill them 30 s later.
    for number in STOP_SIGNALS:
        signal.signal(number, _ignore)
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import api
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    api._terminate_process_handler = _ignore
    logging.disable(logging.ERROR)
    divide = sys.argv.index("--")
    options = run.parse_args([*sys.argv[1:divide], sys.argv[divide + 1]])
    # Its parser would take some of them for its own, and it expands $local_rank.
    options.training_script_args = [argument.replace("$", "$$") for argument in sys.argv[divide + 2 :]]
    if not options.module:
        take_ranks_along()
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
