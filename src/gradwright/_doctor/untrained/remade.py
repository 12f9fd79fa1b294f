"""A layer that a forward pass makes anew in each step."""

import ast
import re

from .. import codes
from ..evidence import source
from ..evidence.sites import Site, Stack
from ..run import Run


class RemadeLayers:
    def __init__(self, run: Run) -> None:
        self._run = run
        # By line: the last step in which it made a parameter, and in how many it has.
        self._remade: dict[Site, tuple[int, int]] = {}

    def layer_made(self, stack: Stack) -> None:
        run = self._run
        site = next((site for site in stack if site.code.co_name != "__init__"), None)
        if site is None or site.code.co_name != "forward":
            return
        statement = source.statement_at(site)
        last, steps = self._remade.get(site, (0, 0))
        function = statement.function if statement else None
        deliberate = function is None or re.search("deepcopy|functional_call|requires_grad", ast.unparse(function))
        # Wrapping a computed result is another mistake, which cuts a graph.
        wraps = statement and statement.calls("Parameter") and not statement.calls("randn", "rand", "zeros", "ones")
        if run.step > last and not (deliberate or wraps):
            self._remade[site] = (run.step, steps + 1)
            # With an optimizer for each step, a model is fitted inside the forward pass.
            if steps + 1 == 8 and 0 < run.training.made < 4:
                message = "this line makes new parameters in each forward pass, so they never train"
                run.report(codes.NOT_OPTIMISED(message, site.at(), help="Make the layer once, in __init__."))
