"""run-folder.md: the files of a run, and the events in events.jsonl."""

from collections.abc import Iterator
from dataclasses import fields

from kiln import run_files
from kiln.observe import events
from kiln.observe.events import Event
from kiln.observe.prometheus import CONTAINER_METRICS
from kiln.system.usage import GpuUsage, Usage
from tools.reference.markup import code, codes, joined, table
from tools.reference.source import attributes_of, doc_of, required


def blocks() -> dict[str, str]:
    names = [(getattr(run_files, constant), each.doc) for constant, each in attributes_of(run_files).items()]
    files = [(code(name if "." in name else f"{name}/"), doc) for name, doc in names if doc]
    sections = [
        joined(
            f"### {event.name}",
            required(doc_of(event), event.__name__),
            table(("Field", "Description"), [(code(name), doc) for name, doc in stored_fields(event)]),
        )
        for event in event_types()
    ]
    return {"files": table(("File", "Contents"), files), "events": joined(*sections)}


def event_types() -> list[type[Event]]:
    return [each for each in vars(events).values() if isinstance(each, type) and Event in each.__mro__[1:]]


def stored_fields(event: type[Event]) -> Iterator[tuple[str, str]]:
    """The name and description of each JSON key, apart from `event` and `time`."""
    attributes = attributes_of(event)
    for field in fields(event):
        if field.type is Usage:
            yield from ((name, description) for name, (_, description) in CONTAINER_METRICS.items())
            yield "cards", f"One object per GPU, with {codes(each.name for each in fields(GpuUsage))}."
        elif field.name in attributes and field.metadata.get("stored", True):
            yield field.name, required(attributes[field.name].doc, f"{event.__name__}.{field.name}")
