from pathlib import Path

import pytest

from kiln.errors import InputError
from kiln.settings import Settings, resolve_settings
from kiln.settings.resolve import read_config

FILES = {
    "c.toml": '# 第一次训练，使用自己的图片数据\ndata = "训练图片"\nlr = 1e-3\ncompile = false\n',
    "c.YML": "# 第一次训练，使用自己的图片数据\ndata: 训练图片\nlr: 1e-3\ncompile: off\nepochs: ~\n",
    "c.json": '{\n"data": "训练图片",\n"lr": 0.001, "compile": "off", "epochs": null}',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_formats_as_windows_saves_them(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(FILES[name].replace("\n", "\r\n").encode(encoding))
    assert resolve_settings({}, {}, tmp_path / name) == Settings(data=Path("训练图片"), lr=0.001, compile=False)


def test_yaml_values_stay_as_written(tmp_path):
    (tmp_path / "c.yaml").write_text("seed: 010\nout: 1.10\ndata: no\n")
    assert resolve_settings({}, {}, tmp_path / "c.yaml") == Settings(seed=10, out=Path("1.10"), data=Path("no"))


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("c.toml", "epoch = 3", "did you mean epochs"),
        ("c.toml", "epochs = 3\nlr = 0,1\n", "line 2"),
        ("c.toml", "[train]\nepochs = 3", "section"),
        ("c.toml", 'epochs = "many"', "epochs in .*c.toml cannot be 'many'"),
        ("c.toml", "batch_size = 1\nbatch-size = 2", "twice"),
        ("c.yaml", "epochs: 1\nepochs: 2", "twice"),
        ("c.yaml", "epochs: 1\n\tlr: 2", "line 2"),
        ("c.toml", "\n", "keys and values"),
        ("c.yaml", "val: [a, b]", "a list"),
        ("c.yaml", "data: [[a]]", "a list"),
        ("c.yaml", "a: &a [x, x]\nb: [*a, *a]", "an alias"),
        ("c.yaml", "a: &a [*a]", "recursive"),
        ("c.yaml", "- epochs", "keys and values"),
        ("c.json", '{"epochs": 1, "epochs": 2}', "twice"),
        ("c.json", '{"format": 2}', "newer image"),
        ("c.ini", "epochs = 3", r"\.toml"),
        ("missing.toml", None, "No such file"),
    ],
)
def test_a_bad_file_gets_cause_and_fix(tmp_path, name, content, said):
    if content:
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=said):
        resolve_settings({}, {}, tmp_path / name)


def test_a_file_must_be_unicode_but_for_its_comments(tmp_path):
    for name, text in (*FILES.items(), ("commented.toml", "# 第一次训练\nepochs = 3\n")):
        (tmp_path / name).write_bytes(text.encode("gbk"))
    for name in FILES:
        with pytest.raises(InputError, match="save it as UTF-8"):
            resolve_settings({}, {}, tmp_path / name)
    assert resolve_settings({}, {}, tmp_path / "commented.toml").epochs == 3


@pytest.mark.parametrize(("name", "text"), [("c.toml", 'data = ["a", "b c"]'), ("c.yaml", "data:\n- a\n- b c")])
def test_data_takes_a_list(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_config(tmp_path / name) == {"data": "a\nb c"}


DEEP = {"a.toml": "a = " + "[" * 9999, "b.toml": "a." * 99_999 + "a = 1", "c.json": "[" * 99_999, "d.yaml": "[" * 600}


@pytest.mark.parametrize("name", DEEP)
def test_deep_nesting_is_refused(tmp_path, name):
    (tmp_path / name).write_text(DEEP[name])
    with pytest.raises(InputError, match="nested too deeply"):
        resolve_settings({}, {}, tmp_path / name)
