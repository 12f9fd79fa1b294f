"""Runs functions."""

import functools
import types
from collections.abc import Sequence
from typing import Any

from ..recorder import Recorder
from ..world import World
from .calls import bind_arguments
from .iterators import Consumer
from .machine import Frame
from .matching import Matching
from .source import Source
from .splitting import request_split
from .statements import END_OF_FUNCTION


class Interpreter(Matching):
    def __init__(self, recorder: Recorder, world: World) -> None:
        super().__init__(recorder, world)
        recorder.before_fixing = functools.partial(request_split, self)

    def interpret(
        self,
        function: types.FunctionType,
        source: Source,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        consume: Consumer | None = None,
    ) -> Any:
        code = function.__code__
        if function not in self.made:
            self.world.add(function)
        cells = {name: types.CellType() for name in (*code.co_varnames, *code.co_cellvars) if name not in source.hidden}
        cells.update(zip(code.co_freevars, function.__closure__ or (), strict=True))
        arguments = bind_arguments(function, args, kwargs)
        for name, value in arguments.items():
            self.name_value(value, name)
            cells[name] = types.CellType(value)
        frame = Frame(function, cells, source.globals, source.node.lineno, consume)
        if consume is not None:
            with self.entered(frame):
                return self.execute(source.body, END_OF_FUNCTION)
        if source.is_generator:
            return self.generator(frame, source.node, source.body, list(cells.values()))
        frame.definition, frame.arguments = source.node, list(arguments.values())
        with self.entered(frame):
            signal = self.split(source.node, source.body, END_OF_FUNCTION)
            signal = self.execute(source.body, END_OF_FUNCTION) if signal is NotImplemented else signal
        assert signal is not None
        return signal.value
