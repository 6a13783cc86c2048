"""The real clients, against a server on loopback that stands in for the hubs, with random weights."""

import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from huggingface_hub import constants, file_download

from kiln.errors import InputError, KilnError
from kiln.tasks.models import find_architecture

TINY = "test_resnet.r160_in1k"


@pytest.fixture
def use_hub(monkeypatch, tmp_path):
    """The client reads its variables once, on import, so its constants are set instead."""

    def use(endpoint, *, offline=False):
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for module in constants, file_download:  # clients before 1.0 keep a copy
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert huggingface_hub.hf_hub_url("a/b", "c").startswith(endpoint), "the test would contact a real hub"
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)

    return use


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            httpd.requests.append(self.path)
            content = httpd.files.get(self.path, b"")
            self.send_response(200 if content else 404)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(httpd.files.get(self.path, b""))

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.files, httpd.requests, httpd.url = {}, [], f"http://127.0.0.1:{httpd.server_port}"
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield httpd
        httpd.shutdown()


@pytest.fixture
def refusing_address():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def build(name, *, pretrained=True, size=32):
    return find_architecture(name, pretrained=pretrained).build(3, size)


def test_weights_are_downloaded_once_and_then_need_no_request(server, use_hub):
    published = timm.create_model(TINY).state_dict()
    server.files[f"/timm/{TINY}/resolve/main/model.safetensors"] = safetensors.torch.save(published)
    use_hub(server.url)
    assert torch.equal(build(TINY).conv1[0].weight, published["conv1.0.weight"])
    server.requests.clear()
    model = build("test_resnet")
    assert server.requests == []
    assert torch.equal(model.conv1[0].weight, published["conv1.0.weight"])
    assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 3)


def test_damaged_weights_are_named(server, use_hub):
    server.files[f"/timm/{TINY}/resolve/main/model.safetensors"] = b"<html>log in first</html>"
    use_hub(server.url)
    with pytest.raises(InputError, match=r"(?s)damaged.*model\.safetensors"):
        build(TINY)


def test_an_unreachable_hub_names_the_mirror_setting_and_no_password(use_hub, refusing_address):
    use_hub(f"http://me:hunter2@{refusing_address}")
    with pytest.raises(KilnError, match=r"(?s)cannot be reached.*HF_ENDPOINT") as caught:
        build(TINY)
    assert refusing_address in caught.value.cause
    assert "hunter2" not in str(caught.value)


def test_a_mirror_that_lacks_the_model(server, use_hub):
    use_hub(server.url)
    with pytest.raises(KilnError, match=r"(?s)HTTP 404.*HF_ENDPOINT"):
        build(TINY)


def test_offline_with_an_empty_cache(server, use_hub):
    use_hub(server.url, offline=True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        build(TINY)
    assert server.requests == []


@pytest.mark.parametrize(
    ("name", "near"),
    [
        ("resnet-18", "resnet18"),
        ("ResNet50", "resnet50"),
        ("resnet18.a1_in1", "resnet18.a1_in1k"),
        ("mobilenet_v3_small", "torchvision/mobilenet_v3_small"),
        ("torchvision/resnet19", "torchvision/resnet18"),
        ("hf-hub:someone/model", "timm model"),
    ],
)
def test_an_unknown_model_names_near_ones(name, near):
    with pytest.raises(InputError, match="there is no model") as caught:
        find_architecture(name, pretrained=True)
    assert near in caught.value.fix


def test_a_transformer_is_built_for_the_image_size():
    assert build("test_vit", pretrained=False, size=48)(torch.zeros(1, 3, 48, 48)).shape == (1, 3)


@pytest.mark.parametrize(
    ("name", "options"), [("shufflenet_v2_x0_5", {}), ("squeezenet1_1", {}), ("googlenet", {"init_weights": False})]
)
def test_torchvision_weights_load_from_torch_home_under_a_new_head(monkeypatch, tmp_path, server, name, options):
    weights = torchvision.models.get_model_weights(name).DEFAULT.value
    monkeypatch.setattr(weights, "url", f"{server.url}/{name}.pth")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    published = torchvision.models.get_model(name, **options).state_dict()
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(published, tmp_path / f"hub/checkpoints/{name}.pth")
    model = build(f"torchvision/{name}")
    first, tensor = next(iter(model.state_dict().items()))
    assert torch.equal(tensor, published[first])
    assert model.train()(torch.zeros(2, 3, 64, 64)).shape == (2, 3)
    assert server.requests == []


def test_unreachable_torchvision_weights_say_where_to_put_them(monkeypatch, tmp_path, refusing_address):
    monkeypatch.setattr(torchvision.models.ResNet18_Weights.DEFAULT.value, "url", f"http://{refusing_address}/r.pth")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with pytest.raises(KilnError, match=f"{tmp_path}/hub/checkpoints/r.pth"):
        build("torchvision/resnet18")
