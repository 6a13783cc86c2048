import codecs

import pytest

from torchkiln.customize.requirements_file import RequirementsFile
from torchkiln.errors import InputError

REAL = """\
# 训练用的依赖，请不要随意修改版本
-i https://index.example.test/simple
--extra-index-url=https://extra.example.test/simple --trusted-host extra.example.test
-f wheels
-rmore/base.txt
-c more/limits.txt

torch==1.12.1+cu113  # the old one
Pillow >= 9 ; python_version >= "3.8"
numpy==1.26.4 \\
    --hash=sha256:aa \\
    --hash=sha256:bb
-e git+https://git.example.test/a.git@v1#egg=a
b[fast] @ https://files.example.test/b-1.tar.gz ; sys_platform == "linux"
"""


def read(tmp_path, data):
    (tmp_path / "more").mkdir(exist_ok=True)
    (tmp_path / "more/base.txt").write_text("tqdm")
    (tmp_path / "more/limits.txt").write_text("scipy<2")
    (tmp_path / "requirements.txt").write_bytes(data if isinstance(data, bytes) else data.encode())
    return RequirementsFile.read(tmp_path / "requirements.txt")


def test_a_real_file(tmp_path):
    file = read(tmp_path, REAL)
    wanted = ["tqdm", "torch==1.12.1+cu113", 'Pillow>=9; python_version >= "3.8"', "numpy==1.26.4"]
    assert [str(line.requirement) for line in file.lines] == wanted
    assert (file.lines[-1].hashes, [line.name for line in file.constraints]) == ({"aa", "bb"}, ["scipy"])
    assert (file.index, file.extra_indexes) == (
        "https://index.example.test/simple",
        ["https://extra.example.test/simple"],
    )
    assert (file.find_links, file.trusted_hosts) == ([(tmp_path / "wheels").as_uri()], ["extra.example.test"])
    assert [(direct.address, direct.extras, direct.marker) for direct in file.direct] == [
        ("git+https://git.example.test/a.git@v1#egg=a", "", ""),
        ("https://files.example.test/b-1.tar.gz", "[fast]", 'sys_platform == "linux"'),
    ]


@pytest.mark.parametrize(
    "saved",
    [
        REAL.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + REAL.encode(),
        REAL.replace("\n", "\r\n").encode("utf-16"),
        REAL.encode("gbk"),
        REAL.replace("\n", " \t\n").replace("more/", "more\\").replace("Pillow ", "Pillow\u00a0").encode(),
    ],
    ids=["crlf", "bom", "powershell", "gbk", "typed on windows"],
)
def test_it_reads_the_same_however_it_was_saved(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, REAL)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("numpy=1.21.2=py38h20f2e39_0", "conda's syntax"),
        ("pip install numpy", r"requirements.txt:2: `pip install numpy` is not a requirement"),
        ("certifi @ file:///croot/certifi_1671/work/certifi", "pip list --format=freeze"),
        ("-e .", "no pyproject.toml or setup.py"),
        ("-r requirements.txt", "includes itself"),
        ("-r gone.txt", "cannot read .*gone.txt"),
        ("http://files.example.test/flash_attn.whl", "not a valid wheel file name"),
        ('tqdm; python_version ~= "abc"', "not a requirement"),
        ("--no-deps", "cannot use `--no-deps`"),
    ],
)
def test_what_cannot_be_used_is_named(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, f"tqdm\n{line}\n")


def test_a_path_in_a_code_page_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"requirements\.txt:2 is not UTF-8"):
        read(tmp_path, "tqdm\n-f 轮子\n".encode("gbk"))


def test_the_build_options_of_a_line(tmp_path):
    text = 'a --config-settings=x=1 -C "y=2 3" --no-build-isolation\nb  # torchkiln: no-import\n--only-binary c,d'
    file = read(tmp_path, text)
    assert [(line.name, line.config_settings, line.imports) for line in file.lines] == [
        ("a", ("x=1", "y=2 3"), True),
        ("b", (), False),
    ]
    assert file.only_binary == ["c", "d"]
    assert read(tmp_path, "a -C k=C:\\x\\ --pre").lines[0].config_settings == ("k=C:\\x\\",)
    for text in ("a --config-settings x", "a --config-settings"):
        with pytest.raises(InputError, match="has no value"):
            read(tmp_path, text)
