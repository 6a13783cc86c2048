"""`--out`: a CSV file that spreadsheets and pandas both read."""

import csv
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from kiln.errors import InputError
from kiln.inference.predict.results import Prediction
from kiln.inference.trained_run import TrainedRun
from kiln.settings.objectives import CLASSIFICATION, MULTI_LABEL
from kiln.utils.atomic import atomic_write

_MOST_PROBABILITIES = 100
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?(e[+-]?\d+)?")


@contextmanager
def writing_csv(
    path: Path, run: TrainedRun, id_column: str | None = None, *, pairs: bool = False, more: Sequence[str] = ()
) -> Iterator[Callable[[Prediction], None]]:
    """The file appears only when it is whole. `more` names further fields of a prediction."""
    has_classes = (
        run.objective in (CLASSIFICATION, MULTI_LABEL) and len(run.description["classes"]) <= _MOST_PROBABILITIES
    )
    classes = run.description["classes"] if has_classes else []
    header = [id_column] * bool(id_column) + ["input"] + ["pair"] * pairs + ["prediction", *more]
    header += ["probability"] * (run.objective == CLASSIFICATION) + [f"probability_{name}" for name in classes]

    def write(found: Prediction) -> None:
        row, fields = found.row, found.fields
        texts = [row.id] * bool(id_column) + [row.text] + [row.pair] * pairs + [found.answer]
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
