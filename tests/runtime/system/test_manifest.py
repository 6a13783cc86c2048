import pytest

from kiln.errors import InputError
from kiln.system import environment
from tests.runtime.system.checks.support import CELLS, write_manifest


def test_reads_what_the_builder_writes_and_ignores_the_rest(tmp_path, monkeypatch):
    mirrors = {"near": {"pip": "http://127.0.0.1/simple", "conda": None}}
    monkeypatch.setenv("KILN_MANIFEST", write_manifest(tmp_path, mirrors=mirrors, lock_digest="abc"))
    loaded = environment.load_manifest()
    assert loaded.build.architectures == ((7, 5), (8, 0), (8, 6), (9, 0), (10, 0), (12, 0))
    assert [cell.image for cell in loaded.cells] == [cell["image"] for cell in CELLS]
    assert loaded.mirrors == {"near": {"pip": "http://127.0.0.1/simple"}}


def test_it_may_be_absent_unless_it_was_named(tmp_path, monkeypatch):
    monkeypatch.delenv("KILN_MANIFEST", raising=False)
    monkeypatch.setattr(environment, "DEFAULT_PATH", str(tmp_path / "absent.json"))
    assert environment.load_manifest() is None
    monkeypatch.setenv("KILN_MANIFEST", str(tmp_path / "absent.json"))
    with pytest.raises(InputError, match="cannot read"):
        environment.load_manifest()


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not valid"), ("[]", "not valid"), ('{"format": 2}', "format 2"), ('{"format": 1}', "lacks 'cell'")],
)
def test_a_damaged_one_is_named(tmp_path, monkeypatch, text, message):
    (tmp_path / "image.json").write_text(text)
    monkeypatch.setenv("KILN_MANIFEST", str(tmp_path / "image.json"))
    with pytest.raises(InputError, match=message):
        environment.load_manifest()
