"""What a file remembers of the original's modules, so that `gw.load` can tell which changes it would miss."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..._findings import codes
from ..._findings.errors import GradwrightError

FORMAT = 1
# Its name as an attribute of a script module, and as a key elsewhere.
LAYOUT = "_gradwright_layout"

# The kinds of tensor. Only the first two are in the `state_dict`, and `.to()` doesn't reach the last two.
PARAMETER, BUFFER, NON_PERSISTENT, ATTRIBUTE, NUMBER = "parameter", "buffer", "non-persistent", "attribute", "number"


@dataclass(frozen=True)
class ModuleLayout:
    # The name of its class.
    name: str
    training: bool = True
    # Whether the recording depends on `training`.
    reads_mode: bool = False
    # The attributes that the recording may depend on, and the values of those that are numbers or flags.
    fixed: list[str] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)
    # Those of `fixed` that a Function reads. They are constants even where the file has an attribute of that name.
    read_by_functions: list[str] = field(default_factory=list)
    # The methods of a module that keeps state, one of which may reset it.
    methods: list[str] = field(default_factory=list)
    # The kind of each tensor, and of each number that the model assigns.
    tensors: dict[str, str] = field(default_factory=dict)
    # The attributes that the model assigns anew.
    assigned: list[str] = field(default_factory=list)
    # Whether the model may go over all its members, and so would notice a new one.
    listed: bool = False
    # Whether it is one of `torch.nn`'s classes, and `values` say all about it.
    stock: bool = False
    children: dict[str, "ModuleLayout"] = field(default_factory=dict)

    def walk(self, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], "ModuleLayout"]]:
        yield path, self
        for name, child in self.children.items():
            yield from child.walk((*path, name))


@dataclass(frozen=True)
class StateDictLayout:
    """What a model's own code for `state_dict` and `load_state_dict` does."""

    # The classes that have such code.
    classes: list[str]
    # For each key of the original's, the tensor that it stands for. None if the keys or values can't be reproduced.
    keys: dict[str, str] | None
    # The tensors that the original's lacks. A dict with one of them comes from a loaded model.
    omitted: list[str]
    # Whether loading does no more than copy each value into its tensor.
    loads_plainly: bool
    # The counters in those classes, with their values. Once one has moved on, `keys` may be others.
    counters: dict[str, Any]


@dataclass(frozen=True)
class Layout:
    root: ModuleLayout
    # Groups of paths that hold one tensor, and that hold one module. The recording reads the first of each.
    ties: list[list[list[str]]] = field(default_factory=list)
    twins: list[list[list[str]]] = field(default_factory=list)
    state_dict: StateDictLayout | None = None
    # For ONNX: the position of each input that eager overwrites, with that of the output which has its new value.
    overwritten: list[list[int]] = field(default_factory=list)
    # For ONNX, whose inputs are always so: whether the model asks if they are contiguous, and different tensors.
    asks_layout: bool = False
    asks_identity: bool = False
    # The fields of each result that the original returns with names.
    records: list[list[str]] = field(default_factory=list)

    def as_text(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, separators=(",", ":"))


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _module_from(fields: dict[str, Any]) -> ModuleLayout:
    values = {name: _with_tuples(value) for name, value in fields["values"].items()}
    children = {name: _module_from(child) for name, child in fields["children"].items()}
    return replace(ModuleLayout(**fields), values=values, children=children)


def read_layout(text: str) -> Layout:
    try:
        fields = json.loads(text)
        if fields.pop("format") <= FORMAT:
            rules = fields["state_dict"] and StateDictLayout(**fields["state_dict"])
            return Layout(**fields | {"root": _module_from(fields["root"]), "state_dict": rules})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        message = f"the model's list of its modules is damaged: {error}"
        raise GradwrightError(codes.FILE(message, help="Copy it again.")) from None
    raise GradwrightError(codes.FILE("this model was written by a newer gradwright", help="Upgrade gradwright."))
