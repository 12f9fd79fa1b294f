"""Each private API of PyTorch that loaded models rely on."""

import copy

import torch
from torch import nn

from gradwright._torch_private import modules as private


def test_the_tables_are_the_modules_own():
    module = nn.Sequential(nn.BatchNorm1d(2))
    norm = module[0]
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    parameters, buffers, _ = private.tables(norm)
    assert list(parameters) == ["weight", "bias"] and private.non_persistent(norm) == {"cache"}
    buffers["cache"] = None
    assert norm.cache is None and private.tables(module)[2] == {"0": norm}
    assert {*private.TABLES, "training"} <= private.BARE_ATTRIBUTES


def test_every_kind_of_hook_is_found():
    module, shared = nn.ReLU(), nn.modules.module
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        with getattr(module, f"register_{kind}_hook")(print) as handle:
            assert private.call_hooks(module) == [handle.id]
        if kind != "full_backward":
            with getattr(shared, f"register_module_{kind}_hook")(print):
                assert private.global_hooks() == [print]
    assert private.call_hooks(module) == private.global_hooks() == []


def test_code_that_has_a_say_in_the_state_dict_is_found():
    assert not private.customises_state_dict(nn.BatchNorm1d(2))
    assert private.customises_state_dict(type("Own", (nn.Module,), {"_save_to_state_dict": lambda *args: None})())
    for kind in ("state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"):
        module = nn.ReLU()
        getattr(module, f"register_{kind}_hook")(lambda *args: None)
        assert private.customises_state_dict(module)


def test_a_script_module_is_read_and_copied():
    module = torch.jit.script(nn.Linear(2, 2))
    assert type(module) is private.CompiledModule and private.compiled(module).hasattr("weight")
    assert {"weight", "in_features", "forward"} <= private.compiled_names(module)
    shallow, deep = (private.compiled_copy(module, deep=deep) for deep in (False, True))
    assert shallow.weight is module.weight and deep.weight.is_leaf and deep.weight is not module.weight
    assert vars(deep).keys() <= private.SCRIPT_ATTRIBUTES


def test_a_graph_module_gets_another_class_and_keeps_its_tables():
    class Own(torch.fx.GraphModule):
        pass

    module, x = torch.fx.symbolic_trace(nn.Linear(2, 2)), torch.ones(2)
    made = private.graph_module_like(module, Own, copy.deepcopy(module.graph))
    assert isinstance(made, Own) and private.tables(made)[0] is private.tables(module)[0]
    assert torch.equal(made(x), module(x))
