import importlib
import marshal

import pytest

from tests.support.commands import CHECKOUT


@pytest.mark.parametrize(
    ("source", "depends"),
    [
        ("x in {1, None}", True),
        ("def f():\n    return lambda: x in {(1, ...), 2}", True),
        ("x in {'a', 'b'}; y = (None, 1)", False),
    ],
)
def test_bytecode_with_an_address_in_a_set_is_found(monkeypatch, source, depends):
    monkeypatch.syspath_prepend(CHECKOUT / "templates/scripts")
    code = marshal.loads(marshal.dumps(compile(source, "module", "exec")))
    assert importlib.import_module("settle_bytecode").depends_on_addresses(code) == depends


def test_bytecode_does_not_depend_on_reference_counts(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "templates/scripts")
    code, header = compile("x = 'two words'", "module", "exec"), bytes(range(16))
    alone = header + marshal.dumps(code)
    held = code.co_consts[0]
    shared = header + marshal.dumps(code)
    assert alone != shared
    (settled,) = set(map(importlib.import_module("settle_bytecode").without_references, (alone, shared)))
    assert settled[:16] == header
    assert marshal.loads(settled[16:]).co_consts[0] == held
