import hashlib

import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.checkpoints.store import write_tensors

TYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int16, torch.uint8, torch.bool]
KINDS = st.tuples(st.sampled_from(TYPES), st.lists(st.integers(0, 3), max_size=4))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.dictionaries(st.text('a./层"', min_size=1), KINDS, max_size=6))
def test_the_library_reads_what_is_written(tmp_path_factory, kinds):
    path, rng = tmp_path_factory.mktemp("file") / "t.safetensors", torch.Generator().manual_seed(0)
    tensors = {name: (9 * torch.rand(shape, generator=rng)).to(dtype) for name, (dtype, shape) in kinds.items()}
    assert write_tensors(tensors, path) == hashlib.sha256(path.read_bytes()).hexdigest()
    torch.testing.assert_close(safetensors.torch.load_file(path), tensors, atol=0, rtol=0)


def test_a_file_that_is_flushed_on_the_way_is_whole(tmp_path):
    tensors = {name: torch.arange(5_000_000) for name in "ab"}
    write_tensors(tensors, tmp_path / "t")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "t"), tensors, atol=0, rtol=0)
