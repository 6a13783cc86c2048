"""Opens the model and the inputs that a command names, and checks them and the machine before it imports torch."""

import csv
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from kiln.console import importing, phase
from kiln.data import tables
from kiln.data.files import SUFFIXES, cache_folder, images_in
from kiln.data.sampler import Unreadable
from kiln.data.sources import is_archive, unpacked
from kiln.data.tables import Layout, Row
from kiln.data.tables.cells import is_damaged
from kiln.data.tables.chat import NoConversationsError
from kiln.data.tables.layout import PROMPTS
from kiln.data.tables.text_file import TextFile
from kiln.data.vision.index import ImageFinder, for_images, list_table
from kiln.errors import InputError, KilnError
from kiln.files import atomic_write
from kiln.inference.trained_run import OWN, Prediction, TrainedRun, is_run, open_run
from kiln.run_files import ADAPTER
from kiln.settings.specs import CHAT, Target
from kiln.system.checks import require_usable_machine
from kiln.system.environment import run_named

_MOST_PROBABILITIES = 100
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?(e[+-]?\d+)?")

_LINES = (".txt", ".md")
_FILE_ENDINGS = (*tables.SUFFIXES, *SUFFIXES)
_CHECK_PATH = "check the path; in a container, mount its folder."
_AS_TEXT = "If it is meant as a text, pass it on standard input, with - in its place."

Rows = Iterable[Row | Unreadable]

_NEW_TOKENS, _BATCH_SIZE, _MAX_WORKERS = 50, 32, 16


def open_model(name: str) -> TrainedRun:
    """A finished run, a model folder, a name on the hub, or a PEFT adapter."""
    folder = run_named(Path(os.path.expanduser(name)))  # noqa: PTH111  (Path's raises for an unknown user)
    if folder.name == ADAPTER and is_run(folder.parent):  # its tokenizer and its classes are there
        return open_run(folder.parent)
    is_path = name.startswith(("/", ".", "~", "runs/")) or name.count("/") > 1 or os.path.isfile(folder)  # noqa: PTH113
    if is_run(folder) or (is_path and "://" not in name and not os.access(f"{folder}/", os.R_OK)):
        return open_run(folder)
    with importing(), phase("finding the model"):
        from kiln.inference.loading import open_published

        return open_published(name)


@contextmanager
def writing_csv(
    path: Path, run: TrainedRun, id_column: str | None = None, *, pairs: bool = False, more: Sequence[str] = ()
) -> Iterator[Callable[[Prediction], None]]:
    """The file appears only when it is whole. `more` names further fields of a prediction."""
    classes = run.description["classes"] if run.target in (Target.CLASS, Target.LABEL_SET) else []
    if len(classes) > _MOST_PROBABILITIES:
        classes = []
    header = [id_column, "input"] if id_column else ["input"]
    header += ["pair", "prediction", *more] if pairs else ["prediction", *more]
    if run.target == Target.CLASS:
        header.append("probability")
    header += [f"probability_{name}" for name in classes]

    def write(found: Prediction) -> None:
        row, fields = found.row, found.fields
        texts: list[str | None] = [row.id, row.text] if id_column else [row.text]
        texts += [row.pair, found.answer] if pairs else [found.answer]
        texts += [str(fields[name]) for name in more]
        numbers = [fields["probability"]] if "probability" in fields else []
        numbers += [fields["probabilities"][name] for name in classes]
        writer.writerow([*map(_as_text, texts), *(f"{number:.7g}" for number in numbers)])

    require_free(path)
    # Without the byte-order mark, Excel reads UTF-8 as the local code page.
    with (
        atomic_write(path) as partial,
        partial.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_as_text, header))
        yield write


def _as_text(cell: str | None) -> str:
    """A spreadsheet would run it as a formula."""
    return f"'{cell}" if cell and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell or ""


def require_free(path: Path) -> None:
    if path.suffix.lower() != ".csv":
        raise InputError(f"--out {path} does not end in .csv.", "name a file such as predictions.csv; or use --json.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path.parent, os.W_OK):
            raise PermissionError(0, "Permission denied")
        if os.path.lexists(path):
            with path.open("rb") as file:
                if not re.match(rb"$|\xef\xbb\xbf(.*,)?input,(pair,)?prediction[,\r]", file.readline(4096)):
                    raise InputError(f"{path} exists, and kiln did not write it.", "give --out another name.")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.", "give --out a file in a writable folder.") from None


@dataclass(frozen=True)
class Inputs:
    rows: Rows
    """An image's row has its path as the text."""
    id_column: str | None = None
    is_one_text: bool = False
    """Whether it is a single text from the command line."""
    is_piped: bool = False
    """Whether the next row may be long in coming."""
    has_pairs: bool = False
    """Whether a row may have a second text."""

    @classmethod
    def joined(cls, parts: list["Inputs"]) -> "Inputs":
        id_column = next((part.id_column for part in parts if part.id_column), None)
        is_one_text = len(parts) == 1 and parts[0].is_one_text
        return cls(
            chain.from_iterable(part.rows for part in parts),
            id_column,
            is_one_text,
            any(part.is_piped for part in parts),
            any(part.has_pairs for part in parts),
        )


def open_images(arguments: list[str], layout: tables.Layout, images: Path | None) -> Inputs:
    finder = ImageFinder(_unpacked(images, layout)) if images else None
    return Inputs.joined([_images_of(argument, layout, finder) for argument in arguments])


def _unpacked(path: Path, layout: tables.Layout) -> Path:
    return unpacked(path, cache_folder(None), layout.encoding) if is_archive(path) else path


def _images_of(argument: str, layout: tables.Layout, finder: ImageFinder | None) -> Inputs:
    try:
        if (path := _unpacked(Path(argument), layout)).is_dir():
            found = [Row(image, None, image) for image in images_in(str(path) if path != Path(argument) else argument)]
            return Inputs(found or [Unreadable(argument, "it holds no images")])
        if path.suffix.lower() in tables.SUFFIXES and path.is_file():
            return _in_table(path, layout, finder)
        exists = os.path.lexists(argument)
        return Inputs([Row(argument, None, argument) if exists else Unreadable(argument, "there is no such file")])
    except OSError as error:
        return Inputs([Unreadable(error.filename or argument, error.strerror or "it cannot be listed")])


def _in_table(path: Path, layout: tables.Layout, finder: ImageFinder | None) -> Inputs:
    if not finder and path.suffix.lower() != ".parquet":
        raise InputError(f"{path} is a table, and the model takes images.", "add their folder as --images.")
    table = tables.open_table(path, for_images(layout, [finder] if finder else []))
    if not table.id_column and finder:  # the image's name identifies the row
        table = tables.open_table(path, replace(table.layout, id_column=table.describe()["image column"]))
    return Inputs(list_table(table, [finder] if finder else [], cache_folder(None))[0], table.id_column)


def open_texts(arguments: list[str], layout: tables.Layout) -> Inputs:
    """Validates the arguments at once, before the model is loaded. The files are read lazily."""
    return Inputs.joined([_texts_of(argument, layout) for argument in arguments])


def _texts_of(argument: str, layout: tables.Layout) -> Inputs:
    if argument == "-":
        return Inputs(
            _piped(sys.stdin.fileno(), "standard input", layout), is_piped=True, has_pairs=layout.pairs is not False
        )
    if os.path.lexists(argument):
        try:
            return _texts_in(_unpacked(Path(argument), layout), layout)
        except OSError as error:
            raise InputError(f"cannot read {argument}: {error.strerror}.", _CHECK_PATH) from None
    if _looks_like_file(argument):
        raise InputError(f"there is no file {argument}.", f"{_CHECK_PATH} {_AS_TEXT}")
    if not argument.strip() or is_damaged(argument):
        raise InputError(f"the input {argument!r} is empty, or is not UTF-8.", "pass a text, a file, or -.")
    if isinstance(row := _row(argument, "the input", layout), Unreadable):
        raise InputError(
            f"the model takes two texts, and {argument[:80]!r} is one.",
            "put a tab between them, as in $'one\\tother'; or pass a table.",
        )
    return Inputs([row], is_one_text=True, has_pairs=row.pair is not None)


def _looks_like_file(argument: str) -> bool:
    if "\n" in argument or "://" in argument:
        return False
    if argument.lower().endswith(_FILE_ENDINGS):
        return True
    first, slash, _ = argument.partition("/")
    return bool(slash) and " " not in argument and (first in ("", "~") or os.path.lexists(first))


def _texts_in(path: Path, layout: tables.Layout) -> Inputs:
    if path.is_fifo() or path.is_char_device():  # process substitution: <(command)
        return Inputs(_piped(path, str(path), layout), is_piped=True, has_pairs=layout.pairs is not False)
    if path.name.lower().endswith(_LINES):
        file = TextFile(path, str(path), layout.encoding)
        file.settle_encoding()
        return Inputs(_samples(file.lines(), str(path), layout), has_pairs=layout.pairs is not False)
    if path.is_dir() or not path.name.lower().endswith(tables.SUFFIXES):
        cause = f"{path} is not a text file or a table, and the model takes text."
        raise InputError(cause, f"pass one of {' '.join(tables.SUFFIXES)}. {_AS_TEXT}")
    try:
        table = tables.open_table(path, layout)
    except NoConversationsError:
        table = tables.open_table(path, replace(layout, chat=None))
    return Inputs(table.rows(), table.id_column, has_pairs="pair column" in table.describe())


def _piped(file: Path | int, name: str, layout: tables.Layout) -> Iterator[Row | Unreadable]:
    """A pipe can be read only once, so its encoding is not detected."""
    encoding = layout.encoding or "utf-8"
    with open(file, encoding=encoding, errors="surrogateescape", closefd=isinstance(file, Path)) as lines:
        yield from _samples(enumerate(lines, 1), name, layout)


def _samples(lines: Iterable[tuple[int, str]], name: str, layout: tables.Layout) -> Iterator[Row | Unreadable]:
    for number, line in lines:
        if is_damaged(line):
            yield Unreadable(f"{name}:{number}", "it has bytes that are not valid in this encoding; see --encoding")
        elif text := line.removeprefix("\ufeff").strip():
            yield _row(text, f"{name}:{number}", layout)


def _row(text: str, place: str, layout: tables.Layout) -> Row | Unreadable:
    if layout.pairs is False or (layout.pairs is None and text.count("\t") != 1):  # None: the model does not say
        return Row(text, None, place)
    if text.count("\t") != 1:
        return Unreadable(place, "the model takes two texts, with one tab between them")
    first, second = text.split("\t")
    return Row(first, None, place, pair=second)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of the same names."""

    device: str
    batch_size: int | None
    max_new_tokens: int | None


def open_inputs(run: TrainedRun, arguments: list[str], layout: Layout, images: Path | None) -> Inputs:
    if run.task == OWN:
        raise InputError(
            f"{run.name} was trained with a custom task, which predict does not support.",
            f"build your model, and call model.load_state_dict(safetensors.torch.load_file({str(run.weights)!r})).",
        )
    if images and not run.takes_images:
        raise InputError("--images has no effect on a model for text.", "drop it.")
    may_take_pairs = run.takes_pairs or (not run.knows_its_data and run.task.startswith("text-"))
    if layout.pair_column and not may_take_pairs:
        raise InputError("--pair-column has no effect on a model that was not trained on pairs.", "drop it.")
    layout = replace(layout, pairs=None if may_take_pairs else False)
    layout = replace(run.like_its_data(layout), chat=PROMPTS if run.task in CHAT else None)
    return open_images(arguments, layout, images) if run.takes_images else open_texts(arguments, layout)


@contextmanager
def on_device(asked: str, to_use_less: str) -> Iterator[tuple[str, int]]:
    """Checks the machine, and then imports torch. Gives the device and the number of CPUs."""
    machine = require_usable_machine(device=asked, out=None)
    device = f"cuda:{machine.index_of(asked)}" if machine.gpus and asked != "cpu" else "cpu"
    cpus = max(1, int(machine.cpus))

    with importing(), phase("importing PyTorch"):
        import torch

    # torch counts the host's cores, not the quota.
    torch.set_num_threads(machine.omp_threads or min(torch.get_num_threads(), cpus))
    try:
        yield device, cpus
    except torch.cuda.OutOfMemoryError:
        raise KilnError(f"{device} ran out of memory.", to_use_less) from None


def predictions(run: TrainedRun, inputs: Inputs, options: Options) -> Iterator[Prediction | Unreadable]:
    rows, size, most = inputs.rows, options.batch_size or _BATCH_SIZE, options.max_new_tokens
    with on_device(options.device, f"use a smaller --batch-size than {size}, or --device cpu.") as (device, cpus):
        from kiln.inference.predictors import Batching, answer_prompts, generate_texts, predict_images, predict_texts

        batching = Batching(size, may_grow=device != "cpu" and not options.batch_size, looks_ahead=not inputs.is_piped)
        if run.takes_images:
            yield from predict_images(run, rows, device=device, batch_size=size, workers=min(cpus, _MAX_WORKERS))
        elif run.task in CHAT:
            yield from answer_prompts(run, rows, batching, device=device, max_new_tokens=most)
        elif run.target == Target.TEXT:
            yield from generate_texts(run, rows, batching, device=device, max_new_tokens=most or _NEW_TOKENS)
        else:
            yield from predict_texts(run, rows, batching, device=device)
