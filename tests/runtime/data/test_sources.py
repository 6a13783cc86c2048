"""Archives, JSON arrays, tables of images, shards and hub datasets. A server on loopback stands in for the hub."""

import io
import json
import shutil
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.cli.data import inspect_data
from kiln.data import sources
from kiln.data.tables import Layout, open_table, text_file
from kiln.errors import InputError, KilnError
from kiln.settings import Settings, resolve_settings
from kiln.tasks.builtin import open_task
from tests.runtime.tasks.hubs import refusing_address, server, use_hub  # noqa: F401
from tests.runtime.toy import whole
from tests.runtime.training import COLOURS, write_images


def report_on(data, **flags):
    return inspect_data(Settings(data=data, **flags))[0]


def as_parquet(folder, path, files=None):
    """As Datasets writes it: the classes' names are in the schema."""
    names = ["red", "blue", "green"]
    rows = [
        {"image": {"bytes": file.read_bytes(), "path": file.name}, "label": names.index(file.parent.name)}
        for file in files or sorted(folder.glob("*/*"))
    ]
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    table = pyarrow.Table.from_pylist(rows).replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path)
    return path


def samples_of(data, **flags):
    """Every image that the model would see, with its class."""
    task, _ = open_task(Settings(data=data, model="small-cnn", image_size=8, augment="none", **flags))
    batches = [whole(source).tensors for source in (task.train_set, task.val_set, task.test_set) if source]
    pixels, labels = (torch.cat([batch[name] for batch in batches]) for name in ("pixels", "labels"))
    return sorted(
        (task.objective.classes[label], image.numpy().tobytes()) for image, label in zip(pixels, labels, strict=True)
    )


def test_every_form_gives_the_images_and_labels_of_the_folders(image_folder, tmp_path):
    expected, files = samples_of(image_folder), sorted(image_folder.glob("*/*"))
    for kind in ("zip", "gztar"):
        assert samples_of(Path(shutil.make_archive(tmp_path / "all", kind, tmp_path, image_folder.name))) == expected
    assert samples_of(as_parquet(image_folder, tmp_path / "one.parquet")) == expected
    (flat := tmp_path / "kaggle/train_images").mkdir(parents=True)
    for number, file in enumerate(files):
        shutil.copy(file, flat / f"{number * 3}.png")
    for header, name in (("id", "{}"), ("file_name", "{}.png"), ("where", "C:\\data\\train_images\\{}.png")):
        rows = [f"{name.format(number * 3)},{file.parent.name}" for number, file in enumerate(files)]
        (tmp_path / "kaggle/train.csv").write_text("\n".join([f"{header},breed", *rows]))
        assert samples_of(tmp_path / "kaggle/train.csv", images=flat) == expected
    (tmp_path / "kaggle/sample_submission.csv").write_text("id,breed\n0,red")
    with pytest.raises(InputError, match="--images"):
        report_on(tmp_path / "kaggle")
    archive = Path(shutil.make_archive(tmp_path / "download", "zip", tmp_path / "kaggle"))
    assert samples_of(archive, images=Path("train_images")) == expected


def test_a_name_that_fits_no_image_or_two_is_skipped_by_its_row(image_folder, tmp_path):
    rows = [f"{file.parent.name}/{file.name},{file.parent.name}" for file in sorted(image_folder.glob("*/*"))]
    (tmp_path / "t.csv").write_text("\n".join(["image,label", *rows, "0.png,red", "../../secret.png,red"]))
    unreadable = report_on(tmp_path / "t.csv", images=image_folder)["unreadable"]
    assert [(each["name"], each["cause"].split("' ")[1][:8]) for each in unreadable] == [
        ("t.csv:38", "could be"),
        ("t.csv:39", "is not i"),
    ]


@pytest.mark.parametrize("images", ["train_images", "."])
def test_each_split_gets_its_own_images_where_their_names_are_the_same(tmp_path, images):
    for seed, split in enumerate(("train", "test")):
        files = sorted(write_images(tmp_path / split, each=4, seed=seed).glob("*/*"))
        (folder := tmp_path / "kaggle" / f"{split}_images").mkdir(parents=True)
        rows = [
            f"{Path(shutil.copy(file, folder / f'{at}.png')).stem},{file.parent.name}" for at, file in enumerate(files)
        ]
        (tmp_path / f"kaggle/{split}.csv").write_text("\n".join(["id,label", *rows]))
    expected = samples_of(tmp_path / "train", test=tmp_path / "test")
    assert samples_of(tmp_path / "kaggle", images=tmp_path / "kaggle" / images) == expected


def test_parquet_with_images_and_texts_needs_a_flag(image_folder, tmp_path):
    table = pyarrow.parquet.read_table(as_parquet(image_folder, path := tmp_path / "t.parquet"))
    pyarrow.parquet.write_table(table.append_column("text", [[f"a photo of {at}" for at in range(36)]]), path)
    with pytest.raises(InputError, match="--image-column image or --text-column text"):
        report_on(path)
    assert [report_on(path, **flags)["kind"] for flags in ({"image_column": "image"}, {"text_column": "text"})] == [
        "images",
        "text",
    ]


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def tarred(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".tgz" else "w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                member.type, member.linkname, content = *content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "own").write_text("mine")
    bad = [
        write(tmp_path / f"{at}.{suffix}", {"a/0.png": b"", name: b"x"})
        for write, suffix in ((zipped, "zip"), (tarred, "tar"))
        for at, name in enumerate([f"{outside}/own", "../../../outside/own"])
    ]
    bad.append(zipped(tmp_path / "windows.zip", {"..\\..\\..\\outside\\own": b"x"}))
    bad.append(tarred(tmp_path / "soft.tar", {"link": (tarfile.SYMTYPE, str(outside)), "link/own": b"x"}))
    bad.append(tarred(tmp_path / "hard.tar", {"link": (tarfile.LNKTYPE, str(outside / "own"))}))
    for archive in bad:
        with pytest.raises(InputError, match=r"outside its own folder|a link"):
            sources.unpacked(archive, tmp_path / "cache")
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("own", "mine")]
    assert [path for path in (tmp_path / "cache").iterdir() if path.is_dir()] == []


@pytest.mark.parametrize(("write", "name"), [(zipped, "a.zip"), (tarred, "a.tgz")])
def test_an_archive_past_the_limit_is_refused_before_it_is_written(tmp_path, monkeypatch, write, name):
    archive = write(tmp_path / name, {"big.txt": bytes(5 * 10**6)})
    monkeypatch.setattr(sources, "ALWAYS_ALLOWED", 10**6)
    monkeypatch.setattr(shutil, "copyfileobj", lambda *_: pytest.fail("it was written"))
    with pytest.raises(InputError, match="which is the limit for its size"):
        sources.unpacked(archive, tmp_path / "cache")


@pytest.mark.parametrize(
    ("write", "name", "kept"),
    [(zipped, "a.zip", 100), (tarred, "a.tgz", 80), (tarred, "a.tar", 1024), (tarred, "a.tar", 1100)],
)
def test_an_archive_that_is_cut_off_is_refused(tmp_path, write, name, kept):
    archive = write(tmp_path / name, {"a/0.txt": b"one", "b/0.txt": b"two"})
    archive.write_bytes(archive.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"(?s)cannot unpack.*copy it again"):
        report_on(archive)


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_huge_header_of_a_tar_is_refused_unread(tmp_path, form):
    with tarfile.open(tmp_path / "a.tgz", "w:gz", format=form) as archive:
        archive.addfile(tarfile.TarInfo("a" * 2**23))
    tracemalloc.start()
    with pytest.raises(InputError, match="header is longer than the limit"):
        sources.unpacked(tmp_path / "a.tgz", tmp_path / "cache")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


def test_a_tar_keeps_long_names_and_hard_links(tmp_path):
    members = {"a" * 200: b"one", "b/link": (tarfile.LNKTYPE, "a" * 200), "./b/link": (tarfile.LNKTYPE, "b/link")}
    folder = sources.unpacked(tarred(tmp_path / "a.tgz", members), tmp_path / "cache")
    assert [(folder / name).read_bytes() for name in members] == [b"one"] * 3


def test_zip_names_in_a_doubtful_encoding_need_the_flag(tmp_path):
    content = zipped(path := tmp_path / "a.zip", {"XXXX/0.png": b"", "kot/0.png": b""}).read_bytes()
    path.write_bytes(content.replace(b"XXXX", "żółw".encode("cp852")))
    with pytest.raises(InputError, match=r"(?s)the names in.*--encoding"):
        sources.unpacked(path, tmp_path / "cache")
    for flags in ({"encoding": "cp852"}, {"usual": ["cp852"]}):
        assert (sources.unpacked(path, tmp_path / "cache", **flags) / "żółw/0.png").exists()


def test_a_zip_from_chinese_windows_keeps_its_class_names(image_folder, tmp_path):
    names = {"red": "红色的花朵", "green": "绿色的叶子", "blue": "蓝色的天空"}
    stand_ins = {name: name[0] * 10 for name in names}
    members = {f"{stand_ins[file.parent.name]}/{file.name}": file.read_bytes() for file in image_folder.glob("*/*")}
    content = zipped(tmp_path / "a.zip", members | {"__MACOSX/._a": b""}).read_bytes()
    for name, chinese in names.items():
        content = content.replace(stand_ins[name].encode(), chinese.encode("gbk"))
    (tmp_path / "a.zip").write_bytes(content)
    assert set(report_on(tmp_path / "a.zip")["classes"]) == set(names.values())


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    texts=st.lists(st.text('a "\\[]{},:\n高😀', max_size=30), min_size=1, max_size=12),
    piece=st.integers(2, 40),
    indent=st.sampled_from([None, 0, 3]),
)
def test_a_json_array_reads_as_its_lines_do_wherever_its_pieces_end(tmp_path_factory, texts, piece, indent):
    folder, rows = (
        tmp_path_factory.mktemp("json"),
        [{"text": f"x{text}x", "label": at / 4, "more": {"a": [1]}} for at, text in enumerate(texts)],
    )
    (folder / "a.json").write_text(json.dumps(rows, indent=indent))
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    expected = [row[:2] for row in open_table(folder / "a.jsonl", Layout()).rows()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_file, "_PIECE", piece)
        assert [row[:2] for row in open_table(folder / "a.json", Layout()).rows()] == expected


def write_table(path, labels, first=0):
    path.write_text(
        "\n".join(["text,label", *(f"the film number {first + at},{label}" for at, label in enumerate(labels))])
    )


def test_a_test_split_is_scored_if_it_has_the_models_labels(tmp_path):
    for at, name in enumerate(("train", "dev", "test")):
        write_table(tmp_path / f"{name}.csv", "01" * (9 - at), 100 * at)

    def sizes(data=tmp_path, **flags):
        found = report_on(data, **flags)
        return found["train_samples"], found["val_samples"], found["test_samples"]

    assert sizes() == (18, 16, 14)
    assert sizes(tmp_path / "train.csv") == (16, 2, 14)
    (tmp_path / "dev.csv").unlink()
    assert sizes() == (16, 2, 14)
    assert sizes(test=tmp_path / "test.csv") == (16, 2, 14)
    write_table(tmp_path / "test.csv", ["-1"] * 9)
    assert "like a placeholder" in report_on(tmp_path / "train.csv")["overview"]["test data"]
    with pytest.raises(InputError, match="labels that the model lacks"):
        sizes(test=tmp_path / "test.csv")


@pytest.fixture
def hub(server, use_hub, tmp_path, monkeypatch):  # noqa: F811
    def publish(files):
        listing = {"id": "a/b", "sha": "a" * 40, "siblings": [{"rfilename": name} for name in files]}
        tree = [
            {"type": "file", "path": name, "size": len(content), "oid": "b" * 40} for name, content in files.items()
        ]
        server.files = {
            f"/api/datasets/a/b/revision/{revision}": json.dumps(listing).encode() for revision in ("main", "a" * 40)
        }
        server.files[f"/api/datasets/a/b/tree/{'a' * 40}?recursive=true&expand=false"] = json.dumps(tree).encode()
        server.files |= {f"/datasets/a/b/resolve/{'a' * 40}/{name}": content for name, content in files.items()}

    use_hub(server.url)
    return publish


def from_hub(address, monkeypatch):
    monkeypatch.setenv("KILN_STAGED", "")  # as in a new command
    return inspect_data(resolve_settings({"data": address}, {}))[0]


def test_a_hub_dataset_in_shards_and_then_without_the_hub(
    hub,
    use_hub,  # noqa: F811
    refusing_address,  # noqa: F811
    tmp_path,
    monkeypatch,
    capsys,
):
    files = sorted(write_images(tmp_path / "images").glob("*/*"))
    parts = {
        "train-00000-of-00002": files[::3],
        "train-00001-of-00002": files[1::3],
        "validation-00000-of-00001": files[2::6],
        "test-00000-of-00001": files[5::6],
    }
    hub(
        {f"data/{name}.parquet": as_parquet(None, tmp_path / "p", part).read_bytes() for name, part in parts.items()}
        | {"README.md": b"#"}
    )
    found = from_hub("hf://datasets/a/b", monkeypatch)
    assert (found["classes"], found["val_samples"], found["test_samples"]) == (dict.fromkeys(COLOURS, 8), 6, 6)
    assert from_hub("hf://datasets/a/b/data/train-00001-of-00002.parquet", monkeypatch)["samples"] == 12
    use_hub(f"http://{refusing_address}")
    assert from_hub("hf://datasets/a/b", monkeypatch) == found
    assert "the copy on this machine is used" in capsys.readouterr().err
    with pytest.raises(KilnError, match="HF_ENDPOINT"):
        from_hub("hf://datasets/a/other", monkeypatch)


@pytest.mark.parametrize(
    ("address", "said"),
    [
        ("hf://datasets/a/b", "(?s)several subsets: cola, mrpc.*hf://datasets/a/b/cola"),
        ("hf://datasets/a/b/sst", "(?s)nothing at.*cola, mrpc"),
        ("hf://datasets/a/c", "(?s)HTTP 404.*HF_TOKEN"),
        ("hf://datasets/a/b/../c", "hf://datasets/OWNER/NAME"),
        ("hf://a/b", "hf://datasets/OWNER/NAME"),
    ],
)
def test_a_wrong_hub_address_downloads_nothing(hub, server, monkeypatch, address, said):  # noqa: F811
    hub({f"{subset}/train-00000-of-00001.parquet": b"PAR1" for subset in ("cola", "mrpc")})
    with pytest.raises(InputError, match=said):
        from_hub(address, monkeypatch)
    assert not [path for path in server.requests if "resolve" in path]
