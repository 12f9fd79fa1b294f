"""A Function that looks its argument up in a table needs the tensor itself, so it runs as it is."""

import pytest
import torch
from support import function

import gradwright as gw

WEIGHT = torch.ones(2)
BY_ID, BY_TENSOR, CHOSEN = {id(WEIGHT): 5.0}, {WEIGHT: 5.0}, {WEIGHT}


@pytest.mark.parametrize(
    "gain", [lambda x: BY_ID.get(id(x), 1.0), lambda x: BY_TENSOR.get(x, 1.0), lambda x: 5.0 if x in CHOSEN else 1.0]
)
def test_a_table_keyed_by_tensors(gain):
    op = gw.compile(function(lambda ctx, x: x * gain(x)))
    with pytest.warns(UserWarning, match="which tensor this is"):
        assert (op(WEIGHT).tolist(), op(WEIGHT.clone()).tolist()) == ([5, 5], [1, 1])
