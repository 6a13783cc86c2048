"""torchrun, with a failed rank's own exit status in place of a traceback: `OPTION… -- SCRIPT ARGUMENT…`."""

import logging
import os
import sys

from kiln.launch.processes import die_with_parent


def main() -> int:
    die_with_parent()
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    logging.disable(logging.ERROR)
    divide = sys.argv.index("--")
    options = run.parse_args([*sys.argv[1:divide], sys.argv[divide + 1]])
    # Its parser would take some of them for its own, and it expands $local_rank.
    options.training_script_args = [argument.replace("$", "$$") for argument in sys.argv[divide + 2 :]]
    try:
        run.run(options)
    except ChildFailedError as error:
        status = error.get_first_failure()[1].exitcode
        return 128 - status if status < 0 else status
    except SignalException as error:
        return 128 + error.sigval
    except (RuntimeError, OSError) as error:
        print(f"torchrun: {str(error).strip().splitlines()[0]}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main())  # its store's threads may wait for peers that are gone
