"""Snapshots and model folders, against a server on loopback that stands in for the hubs."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import torchvision

from kiln.cli.inference import fetch
from kiln.errors import InputError, KilnError
from kiln.hub import is_whole, snapshot
from kiln.tasks.models import fetch_model, find_architecture
from tests.runtime.tasks.hubs import refusing_address, server, use_hub

__all__ = ["refusing_address", "server", "use_hub"]

MODEL = "someone/tiny"
TINY = "test_resnet.r160_in1k"
LIGHT = ["config.json", "tokenizer.json", "tokenizer_config.json"]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
COPIES = ["tf_model.h5", "flax_model.msgpack", "onnx/model.onnx", "onnx/tokenizer.json", "rust_model.ot", "README.md"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path, server, use_hub):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    use_hub(server.url)


def publish(server, *names):
    server.files[f"/api/models/{MODEL}"] = json.dumps({"siblings": [{"rfilename": name} for name in names]}).encode()
    for name in names:
        content = {"weight_map": dict(zip("ab", SHARDS, strict=True))} if name == INDEX else {"this is": name}
        server.files[f"/{MODEL}/resolve/main/{name}"] = json.dumps(content).encode()


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize(
    ("offered", "taken"),
    [
        (["model.safetensors", "pytorch_model.bin"], ["model.safetensors"]),
        ([INDEX, *SHARDS, "consolidated.safetensors", "pytorch_model.bin"], [INDEX, *SHARDS]),
        (["pytorch_model.bin"], ["pytorch_model.bin"]),
    ],
)
def test_a_snapshot_has_one_set_of_weights_and_then_needs_no_request(server, offered, taken):
    publish(server, *LIGHT, *offered, *COPIES)
    assert names_in(snapshot(MODEL, weights=False)) == LIGHT
    folder = snapshot(MODEL)
    assert names_in(folder) == sorted(LIGHT + taken)
    server.requests.clear()
    assert snapshot(MODEL) == snapshot(MODEL, weights=False) == folder
    assert server.requests == []


@pytest.mark.parametrize("lost", ["tokenizer.json", SHARDS[1]])
def test_a_half_downloaded_model_is_completed(server, lost):
    publish(server, *LIGHT, INDEX, *SHARDS)
    (snapshot(MODEL) / lost).unlink()
    assert (snapshot(MODEL) / lost).is_file()


@pytest.mark.parametrize("status", [401, 403, 404])
def test_an_unknown_model_is_bad_input(server, status):
    server.statuses[f"/api/models/{MODEL}"] = status
    with pytest.raises(InputError, match=f"there is no model '{MODEL}'"):
        snapshot(MODEL)


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_model_names_the_token(server, status):
    publish(server, *LIGHT, "model.safetensors")
    server.statuses |= {path: status for path in server.files if "/resolve/" in path}
    with pytest.raises(InputError, match=r"(?s)gated.*HF_TOKEN"):
        snapshot(MODEL)


@pytest.mark.parametrize(
    ("files", "cause"), [([*LIGHT, "tf_model.h5"], "no weights"), (["config.json", "model.safetensors"], "tokenizer")]
)
def test_a_model_of_another_kind_is_refused_before_any_download(server, files, cause):
    publish(server, *files)
    with pytest.raises(InputError, match=cause):
        snapshot(MODEL)
    assert server.requests == [f"/api/models/{MODEL}"]


def test_an_unreachable_hub_names_the_mirror_setting_and_no_password(use_hub, refusing_address):
    use_hub(f"http://me:hunter2@{refusing_address}")
    with pytest.raises(KilnError, match=r"(?s)cannot be reached.*HF_ENDPOINT") as caught:
        snapshot(MODEL)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("find", [snapshot, lambda name: find_architecture(name, pretrained=True)])
@pytest.mark.parametrize(
    ("name", "cause"),
    [("./gone", "no model folder"), ("a/b/c", "no model folder"), ("models/gone", "folder"), ("models", r"\.json")],
)
def test_a_folder_that_is_missing_or_holds_no_model(find, name, cause):
    Path("models").mkdir()
    with pytest.raises(InputError) as caught:
        find(name)
    assert caught.match(f"error: .*{cause}")


def test_fetch_fills_a_folder_with_real_files_and_can_be_repeated(server, capsys):
    publish(server, *LIGHT, INDEX, *SHARDS, *COPIES)
    folder = Path(MODEL)
    folder.mkdir(parents=True)
    (folder / "notes.txt").write_text("mine")
    for _ in range(2):
        fetch(MODEL, folder, as_json=True)
        assert json.loads(capsys.readouterr().out)["files"] == sorted([*LIGHT, INDEX, *SHARDS, "kiln-model.json"])
    assert names_in(folder) == sorted([*LIGHT, INDEX, *SHARDS, "kiln-model.json", "notes.txt"])
    assert not any(path.is_symlink() for path in folder.iterdir())
    assert snapshot(MODEL) == folder


def test_a_model_downloads_before_torch_is_installed(server, tmp_path):
    publish(server, *LIGHT, "model.safetensors")
    (tmp_path / "here/torch.py").write_text("raise ImportError")
    variables = {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "early"), "HF_HUB_OFFLINE": "0"}
    subprocess.run([sys.executable, "-m", "kiln.hub", MODEL], env=os.environ | variables, check=True)
    (folder,) = tmp_path.glob("early/*/snapshots/*")
    assert is_whole(folder, weights=True)


def test_fetch_never_overwrites_other_files(server):
    publish(server, *LIGHT, "model.safetensors")
    Path("model.safetensors").write_text("a week of training")
    with pytest.raises(InputError, match=r"model\.safetensors exists"):
        fetch_model(MODEL, Path())
    with pytest.raises(InputError, match="not a folder"):
        fetch_model(MODEL, Path("model.safetensors/below"))
    assert names_in(".") == ["model.safetensors"]
    assert Path("model.safetensors").read_text() == "a week of training"


@pytest.mark.parametrize(
    ("name", "kept"), [("test_resnet", TINY), (f"timm/{TINY}", TINY), ("torchvision/squeezenet1_1",) * 2]
)
def test_an_image_model_s_folder_needs_no_cache_and_no_network(monkeypatch, tmp_path, server, name, kept):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "hub"))
    if name.startswith("torchvision"):
        monkeypatch.setattr(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.value, "url", f"{server.url}/s.pth")
        torch.save(published := torchvision.models.squeezenet1_1().state_dict(), file := io.BytesIO())
        server.files["/s.pth"] = file.getvalue()
    else:
        published = timm.create_model(TINY).state_dict()
        server.files[f"/timm/{TINY}/resolve/main/model.safetensors"] = safetensors.torch.save(published)
    fetch_model(name, Path("copy"))
    fetched = fetch_model(name, Path("copy"))
    shutil.rmtree(tmp_path / "hub")
    server.requests.clear()

    architecture = find_architecture("copy", pretrained=True)
    first, tensor = next(iter(architecture.build(3, 32).state_dict().items()))
    assert torch.equal(tensor, published[first])
    assert architecture.name == kept
    assert server.requests == []

    weights = next(Path("copy", file) for file in fetched.files if not file.endswith(".json"))
    weights.write_bytes(weights.read_bytes()[:1000])
    with pytest.raises(InputError, match="damaged"):
        architecture.build(3, 32)


def test_a_stray_folder_does_not_hide_a_published_model():
    Path("test_resnet").mkdir()
    assert find_architecture("test_resnet", pretrained=True).name == TINY
