import io
import math

import pytest
import torch

from kiln.errors import KilnError
from kiln.observe.terminal import Terminal
from kiln.settings import Settings
from kiln.trainer.device import explaining_device_errors
from kiln.trainer.fit import fit
from tests.runtime.toy import Toy
from tests.runtime.training import CPU, read_json


class Overflowing(Toy):
    """Its batch norm's variance overflows, which leaves the weights and the losses finite."""

    def forward(self, model, batch):
        outputs = model(batch["x"])
        model[1].running_var.data.fill_(math.inf)
        return outputs


class BadInValidation(Toy):
    def forward(self, model, batch):
        return model(batch["x"]) * (1 if model.training else math.nan)


class Masked(Toy):
    def build_model(self):
        model = super().build_model()
        model.register_buffer("mask", torch.tensor([0, -math.inf]))
        return model


@pytest.mark.parametrize(
    ("task", "said"), [(Overflowing(stateful=True), "running statistics"), (BadInValidation(), "validation loss")]
)
def test_a_run_that_diverges_with_finite_weights_fails(tmp_path, task, said):
    output = io.StringIO()
    with pytest.raises(KilnError, match=f"diverged.*{said}"):
        fit(task, Settings(out=tmp_path, max_steps=2), CPU, sinks=[Terminal(output, output)])
    assert "bottleneck" not in output.getvalue()
    assert read_json(tmp_path / "summary.json")["status"] == "failed"
    assert not (tmp_path / "model.safetensors").exists()


def test_an_infinite_mask_is_no_divergence(tmp_path):
    assert fit(Masked(), Settings(out=tmp_path, max_steps=2), CPU)["status"] == "done"


@pytest.mark.parametrize(
    ("message", "said"),
    [
        ("CUDA error: out of memory", "--micro-batch-size 4"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "--micro-batch-size 4"),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "--micro-batch-size 4"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "--micro-batch-size 4"),
        ("Unable to find a valid cuDNN algorithm to run convolution", "--micro-batch-size 4"),
        ("CUDA error: unspecified launch failure", "grep Xid"),
        ("CUDA error: uncorrectable ECC error encountered", "hardware fault"),
        ("CUDA error: device-side assert triggered", "CUDA_LAUNCH_BLOCKING"),
        ("CUDA driver error: operation not supported", "--allocator default"),
        ("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", "CUDNN_STATUS_EXECUTION_FAILED"),
    ],
)
def test_cudas_failures_get_cause_and_fix(message, said):
    """The errors are stand-ins, in torch's words."""
    with pytest.raises(KilnError, match=said), explaining_device_errors(lambda: 8, CPU):
        raise RuntimeError(message)


def test_a_bug_keeps_its_traceback():
    with pytest.raises(RuntimeError, match="shapes"), explaining_device_errors(lambda: 8, CPU):
        raise RuntimeError("mat1 and mat2 shapes cannot be multiplied")
