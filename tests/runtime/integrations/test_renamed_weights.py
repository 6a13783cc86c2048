"""A resume of a model that Transformers 5 saves under older weight names."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from kiln.errors import InputError
from kiln.integrations.transformers import KilnCallback


def vit(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **sizes))


@pytest.fixture
def resume(tmp_path, monkeypatch):
    monkeypatch.setattr("kiln.integrations.transformers.protect_loader_workers", lambda: None)
    vit(0).save_pretrained(tmp_path / "checkpoint-2")

    def resume(**sharding):
        model, callback = vit(1), KilnCallback()
        if not model.load_state_dict(load_file(tmp_path / "checkpoint-2/model.safetensors"), False).missing_keys:
            pytest.skip("this Transformers keeps the names")
        sizes = {"train_batch_size": 1, "gradient_accumulation_steps": 1, "world_size": 1}
        args = SimpleNamespace(output_dir=tmp_path, **sizes, **({"fsdp": None, "deepspeed": None} | sharding))
        state = transformers.TrainerState(global_step=2)
        callback.on_train_begin(args, state, None, model=model)
        callback.on_train_end(args, state, None)
        return model

    return resume


def test_the_skipped_weights_are_loaded(resume):
    torch.testing.assert_close(resume().state_dict(), vit(0).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("name", "state"), [("fsdp", "pytorch_model_fsdp_0"), ("deepspeed", "global_step2")])
def test_a_sharded_model_is_refused_unless_it_was_loaded_from_its_own_state(resume, tmp_path, name, state):
    with pytest.raises(InputError, match=r"has skipped 16 weights .* no FSDP or DeepSpeed state"):
        resume(**{name: True})
    (tmp_path / "checkpoint-2" / state).mkdir()
    resume(**{name: True})


def test_sharding_by_accelerate_is_noticed(resume, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(InputError, match="no FSDP or DeepSpeed state"):
        resume()
