import json
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.checkpoints.store import pack, unpack
from kiln.errors import InputError

PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
KEYS = st.integers() | st.sampled_from(["tensor", "dict", "float", ""])


def nested(inner):
    return st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner) | st.lists(KEYS).map(Counter)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.recursive(PLAIN, nested, max_leaves=8))
def test_plain_state_comes_back_from_strict_json_with_its_types(state):
    back = unpack(json.loads(json.dumps(pack(state, {}), allow_nan=False)), {})
    assert (back, type(back)) == (state, type(state))


def test_tensors_are_copied_under_their_names():
    average, tensors = torch.ones(2), {}
    packed = pack({"state": {"fc.weight": {"exp_avg": average}}}, tensors)
    average.zero_()
    assert list(tensors) == ["state/fc.weight/exp_avg"]
    assert unpack(packed, tensors)["state"]["fc.weight"]["exp_avg"].tolist() == [1, 1]


def test_what_would_need_pickling_is_refused():
    with pytest.raises(InputError, match="cannot save schedule/rule"):
        pack({"schedule": {"rule": len}}, {})
