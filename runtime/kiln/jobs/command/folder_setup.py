"""Gets a command's run folder ready for a start: the last crash, --fresh, and the bucket's files."""

import shlex
from pathlib import Path

from kiln.errors import InputError, print_stderr
from kiln.jobs.command.command_line import CommandLine
from kiln.jobs.sync.folder.archive import COMMAND_KIND
from kiln.jobs.sync.folder.restore import catch_up_folder
from kiln.jobs.sync.folder.state import FolderState
from kiln.launch.rank import command_id, is_restart
from kiln.ownership import is_command_run
from kiln.run_files import ATTEMPTS, COMMAND, FRESH, LOG
from kiln.rundir.command_folder import Attempts, file_system_time, require_free_for_command
from kiln.rundir.folder import RunFolder
from kiln.rundir.written_files import command_files
from kiln.settings import Settings
from kiln.storage.bucket import Bucket


def require_apart_from_code(folder: RunFolder, settings: Settings, command: CommandLine) -> None:
    """In a project's folder, the user's own edits could not be told from what the command writes."""
    places = {"the working directory": Path.cwd(), command.name: command.script}
    held = next(
        (name for name, path in places.items() if path and path.resolve().is_relative_to(folder.path.resolve())), None
    )
    if held and (settings.sync or settings.fresh):
        flag = "--sync would upload" if settings.sync else "--fresh would move"
        cause = f"--out {folder.path} holds {held}, and {flag} every file that changes there, your own too."
        raise InputError(cause, f"give the run a folder of its own, such as {folder.path / 'runs/1'}.")


def open_command_folder(folder: RunFolder, settings: Settings, words: list[str]) -> None:
    """Call it with the folder claimed. `words` are the command's, without secrets."""
    require_free_for_command(folder)
    attempts = Attempts.of(folder).crashed(folder).write(folder)
    # A job that the scheduler has requeued must not start over again.
    fresh = settings.fresh and not (is_restart() and folder.read(FRESH).get("by") == command_id())
    if settings.sync:
        catch_up_folder(folder, Bucket(settings.sync), COMMAND_KIND, fresh=fresh)
        _tell_what_is_not_synced(folder, attempts, settings.sync)
    if fresh:
        if is_command_run(folder.path):
            aside = folder.move_aside([*command_files(folder.path, attempts.since), ATTEMPTS])
            print_stderr(f"the earlier run in this folder was moved to {aside}")
            Attempts(since=file_system_time(folder)).write(folder)
        folder.write_json(FRESH, {"by": command_id()})
    elif (earlier := folder.read(COMMAND).get("command", words)) != words:
        print_stderr(f"this folder holds the files of another command, and they stay: {shlex.join(earlier)}")


def is_only_unsent(folder: RunFolder, settings: Settings, words: list[str]) -> bool:
    """Whether this command has finished, and the bucket lacks its result."""
    state = FolderState.of(folder, settings.sync) if settings.sync else None
    is_done = folder.summary().get("status") == "done" and folder.read(COMMAND).get("command") == words
    return bool(state and is_done and COMMAND in state.changed_among(state.local_files(folder)))


def _tell_what_is_not_synced(folder: RunFolder, attempts: Attempts, address: str) -> None:
    state = FolderState.of(folder, address)
    own = state.local_files(folder) if state else command_files(folder.path, attempts.since)
    if others := sorted(command_files(folder.path, 0).keys() - own.keys() - {LOG}):
        examples = ", ".join(others[:3]) + ", …" * (len(others) > 3)
        print_stderr(f"files that were in {folder.path} before this run are not uploaded ({len(others):,}): {examples}")
