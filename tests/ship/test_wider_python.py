"""What models from other packages do around their Functions."""

import numpy as np
import pytest
import torch
from exported_support import assumptions, exported
from support import Spike, assert_matches, function, rand
from torch import nn

import gradwright as gw


def matches(x, kind=("scale", 2.0)):
    match kind:
        case ("shift", amount):
            return x + amount
        case ("scale", float(amount)) if amount > 1:
            return Spike.apply(x) * amount
        case _:
            return x


def pieces(x):
    yield x
    yield from (Spike.apply(x) * factor for factor in (2, 3))


def delegates(x):
    return sum(map(torch.tanh, pieces(x)))


def asks_pytorch(x):
    is_watched = torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    return x if is_watched else Spike.apply(x)


@torch.compiler.disable
def kept_from_the_compiler(x):
    return Spike.apply(x) * 2


def wrapped(x):
    return kept_from_the_compiler(x) + 1


def distribution(x):
    return torch.distributions.Normal(Spike.apply(x), 2.0, validate_args=False).log_prob(x * 0.5)


def constants_leave_pytorch(x):
    order = torch.cat([torch.tensor([1]), torch.arange(1)])
    return Spike.apply(x).permute(*order) * float(np.sum(torch.arange(3.0).numpy())) * sum(torch.ones(2).tolist())


def unused_message(x):
    message = f"got {x.shape}, with {x.size(0)} rows"
    if x.dim() != 2:
        raise ValueError(message)
    return Spike.apply(x)


def list_times_a_size(x):
    return torch.stack([Spike.apply(x).sum(0)] * x.size(0))


def optional_mask(x):
    mask = None if bool((x > -1).all()) else x > -1
    if mask is not None:
        mask = torch.where(mask, 0.0, -5.0)
    return Spike.apply(x if mask is None else x + mask)


MODELS = [matches, delegates, asks_pytorch, wrapped, distribution, constants_leave_pytorch, unused_message]


@pytest.mark.parametrize("convert", [gw.script, exported])
@pytest.mark.parametrize("model", [*MODELS, list_times_a_size, optional_mask])
def test_it_ships_with_free_sizes(model, convert):
    loaded = convert(model, rand(3, 4))
    assert_matches(loaded, model, rand(6, 2))
    assert_matches(loaded, model, rand(2, 5, scale=0.1))


class Augments(nn.Linear):
    def forward(self, x):
        if self.training:
            x = torch.from_numpy(np.flip(x.detach().numpy(), 0).copy())
        return Spike.apply(super().forward(x))


def test_a_mode_that_cannot_be_recorded_raises():
    model = Augments(4, 2).eval()
    loaded = gw.script(model, rand(3, 4))
    assert_matches(loaded, model, rand(5, 4))
    with pytest.raises(Exception, match="evaluation mode"):
        loaded.train()(rand(3, 4))


def test_flags_for_which_the_function_raises_become_a_guard():
    def forward(ctx, x, table):
        if ctx.needs_input_grad[1]:
            raise NotImplementedError("the table has no gradient")
        return x * table

    scale = function(forward, lambda ctx, grad: (grad * 3, None))

    def model(x, table):
        return scale.apply(x, table)

    for loaded in (gw.script(model, (rand(3), torch.ones(3))), exported(model, rand(3), torch.ones(3))):
        assert_matches(loaded, model, rand(5), torch.randn(5))
        with pytest.raises(Exception, match="assuming"):
            loaded(rand(3), rand(3))


def test_a_side_for_gradients_only_follows_each_call():
    def model(x):
        if x.requires_grad and x.dim() == 2:
            return x / torch.linalg.vector_norm(x, dim=1, keepdim=True)
        return x * 2

    loaded = exported(model, rand(3, 4))
    assert_matches(loaded, model, rand(2, 4))
    assert_matches(loaded, model, torch.randn(2, 4), order=0)


def test_guards_speak_of_the_users_expression():
    def model(x):
        if x.size(0) > 2:
            return x.sum(0)
        return x

    program = gw.export(model, rand(3, 4))
    assert "x.size(0) > 2 is True" in assumptions(program) and "condition" not in assumptions(program)


def test_batch_norm_before_an_activation_in_place():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True)).eval()
    assert_matches(exported(model, rand(3, 4)), model, rand(5, 4))


def attends(x, keep):
    mask = None if bool(keep.all()) else keep[:, None, :]
    return nn.functional.scaled_dot_product_attention(x, x, x, mask, dropout_p=0.3, is_causal=mask is None)


def test_dropout_on_both_sides_of_a_branch_draws_as_in_eager():
    keep = torch.tensor([[True, True, False], [False, False, False]])
    loaded = exported(attends, rand(2, 3, 4), keep)
    assert_matches(loaded, attends, rand(2, 3, 4), keep)
    assert_matches(loaded, attends, rand(3, 5, 4), torch.ones(3, 5, dtype=torch.bool))


def test_dropout_on_one_side_of_a_branch_on_values_is_refused():
    def model(x):
        return nn.functional.dropout(x, 0.5) if x.sum() > 0 else x * 2

    with pytest.raises(gw.Unsupported, match="draw other random numbers"):
        gw.export(model, rand(3))


def test_an_operator_on_two_sizes():
    def model(x):
        return x * torch.div(x.size(0), 2, rounding_mode="trunc")

    assert_matches(exported(model, rand(3)), model, rand(7))
