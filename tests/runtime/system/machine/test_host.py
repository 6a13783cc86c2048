import pytest

from kiln.system import machine


@pytest.mark.parametrize(
    ("line", "has_bf16"),
    [("flags\t\t: avx2 amx_bf16", True), ("flags\t\t: avx2 avx512f", False), ("Features\t: asimd bf16", True)],
)
def test_cpu_model(tmp_path, line, has_bf16):
    cpuinfo = tmp_path / "cpuinfo"
    cpuinfo.write_text(f"processor\t: 0\nmodel name\t: Xeon 8480\n{line}\n\nprocessor\t: 1\n")
    assert machine.cpu_model(cpuinfo) == ("Xeon 8480", has_bf16)


def test_the_compiler_is_the_one_that_torch_would_call(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    assert machine.has_compiler()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not machine.has_compiler()
