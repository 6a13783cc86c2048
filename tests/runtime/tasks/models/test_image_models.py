"""The real clients, against a server on loopback that stands in for the hubs, with random weights."""

import pytest
import safetensors.torch
import timm
import torch
import torchvision

from kiln.errors import InputError, KilnError
from kiln.tasks.models import find_architecture
from tests.runtime.tasks.hubs import refusing_address, server, use_hub

__all__ = ["refusing_address", "server", "use_hub"]

TINY = "test_resnet.r160_in1k"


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
def test_an_unknown_model_suggests_similar_names(name, near):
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
