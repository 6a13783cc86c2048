"""Runs torchrun, and exits with a failed rank's status instead of a traceback: `OPTION… -- PROGRAM ARGUMENT…`."""

import logging
import os
import signal
import sys
from contextlib import suppress

from kiln.errors import KilnError
from kiln.launch.processes import die_with_parent, ranks_of
from kiln.launch.rendezvous import listener
from kiln.signals import STOP_SIGNALS, handling, shell_status


def open_store(address: str, port: int) -> object:
    """torch's store would listen on every interface, with no authentication. Its later one on this port shares this."""
    import torch
    from torch.distributed import TCPStore

    with suppress(TypeError), listener(address, port) as server:  # before 2.1, torch takes no socket
        server.setblocking(True)
        options = {"is_master": True, "wait_for_workers": False, "multi_tenant": True}
        if "2.4" <= torch.__version__ < "2.8":  # nor does the default server of these
            options["use_libuv"] = False
        store = TCPStore(address, port, master_listen_fd=server.fileno(), **options)  # type: ignore[arg-type]
        server.detach()
        return store
    return None


def _ignore(signum: int, frame: object) -> None:
    """Unlike SIG_IGN, a handler is not inherited by the ranks."""


def _kill_ranks(signum: int, frame: object) -> None:
    for rank in ranks_of(os.getpid()):
        with suppress(ProcessLookupError):
            os.killpg(rank, signal.SIGKILL)  # with its data loader workers
    os._exit(1)


def main() -> int:
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import api
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    api._terminate_process_handler = _ignore
    logging.disable(logging.ERROR)
    divide = sys.argv.index("--")
    given = dict(option.split("=", 1) for option in sys.argv[1:divide])
    bound = given.pop("--listen", None)
    words = [f"{name}={value}" for name, value in given.items()]
    options = run.parse_args([*words, "--monitor_interval=0.1", "--no_python", sys.argv[divide + 1]])
    # torchrun's parser would consume some of the script's arguments, and it expands $local_rank.
    options.training_script_args = [argument.replace("$", "$$") for argument in sys.argv[divide + 2 :]]
    try:
        _store = open_store(bound, options.master_port) if bound else None
        run.run(options)
    except ChildFailedError as error:
        return shell_status(error.get_first_failure()[1].exitcode)
    except (RuntimeError, OSError, KilnError) as error:
        print(f"torchrun: {str(error).strip().splitlines()[0]}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    # A signal sent to the whole job is meant for the ranks. torchrun would die of it, or kill them 30 s later.
    with handling(STOP_SIGNALS, _ignore), handling([signal.SIGUSR2], _kill_ranks):
        die_with_parent(signal.SIGUSR2)  # a user's ranks would not end by themselves
        os._exit(main())  # its store's threads may wait for peers that are gone
