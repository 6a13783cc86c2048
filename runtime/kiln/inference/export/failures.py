"""Turns an exporter's long traceback into a short error."""

import errno
import re
from collections.abc import Iterator

from kiln.errors import KilnError
from kiln.tasks.models.failures import first_line

_OPERATORS = (
    r"No ONNX function found for .*?op='([\w.]+)'",
    r"Error when translating node .*?target=torch\.ops\.(\w+\.\w+)",
    r"Exporting the operator '?([\w:]+)",
    r"ONNX export failed on an operator with unrecognized namespace '?([\w:]+)",
    r"Unsupported: ONNX export of (?:operator )?([\w:]+)",
    r"Could not find an implementation for (\w+)",
)


def explain(errors: list[Exception]) -> Exception:
    """Takes each exporter's failure, in order."""
    causes = [cause for error in errors for cause in _chain(error)]
    for cause in causes:
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            return cause
    if isinstance(errors[0], KilnError):
        return errors[0]
    for cause in causes:
        for pattern in _OPERATORS:
            if operator := re.search(pattern, str(cause)):
                fix = "replace it with operators that ONNX supports, or try a container image with a newer torch."
                return KilnError(f"the operator {operator[1].replace('.', '::')} cannot be exported to ONNX.", fix)
    if branches_on_values(errors[0]):
        fix = "use torch.where or torch.cond in place of `if` and .item()."
        return KilnError("the model cannot be exported: it has data-dependent control flow or shapes.", fix)
    *_, root = _chain(errors[0])
    return KilnError(f"the model cannot be exported: {first_line(root)}", "try a container image with a newer torch.")


def branches_on_values(error: Exception) -> bool:
    return any("DataDependent" in type(cause).__name__ for cause in _chain(error))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
