"""Gives the pixel cache the space that checkpoints and the system can spare."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kiln.data.cache import cache_folder
from kiln.data.vision.dataset import image_sources
from kiln.data.vision.pixel_cache import Room, drop_unused
from kiln.launch.rank import local_ranks
from kiln.plan import Plan
from kiln.rundir.disk_checks import is_in_memory
from kiln.settings import Settings
from kiln.system.machine import Machine
from kiln.tasks import Task

_FREE_FOR_OTHERS = 4 * 2**30


@contextmanager
def pixels_cached(
    task: Task, plan: Plan, settings: Settings, machine: Machine, *, checkpoint_bytes: int
) -> Iterator[None]:
    folder = cache_folder(settings.cache)
    sources = image_sources(task.train_set, task.val_set) if plan.pixel_cache.value else []
    # The recent checkpoints, the best, one in progress and the result; doubled, as the cache yields at half of this.
    free = 2 * (settings.keep_checkpoints + 3) * checkpoint_bytes + _FREE_FOR_OTHERS
    # What is not in the page cache is slower to read than its JPEG is to decode. A tmpfs gives nothing back.
    fraction = 0.1 if sources and is_in_memory(folder) else 0.5
    bytes_per_image = fraction * machine.memory_bytes * local_ranks() / max(1, sum(map(len, sources)))
    with ExitStack() as stack:
        for source in sources:
            room = Room(folder=folder, most_bytes=int(bytes_per_image * len(source)), free_bytes=free)
            # Each rank reads other images in each epoch, so its own store fills slowly.
            stack.enter_context(source.caching(room, beside_store=machine.ranks > 1 or not plan.pixel_cache.is_open))
        drop_unused(folder)  # what killed runs have left
        yield
