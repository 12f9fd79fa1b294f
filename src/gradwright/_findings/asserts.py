"""What pytest makes of a file, whose asserts it rewrites on import. Only a running pytest is asked."""

import ast
import functools
import sys
import types
import warnings
from typing import Any

# The global under which rewritten code finds pytest's helpers. No source can spell such a name.
HELPERS = "@pytest_ar"


def compiled_by_pytest(text: str, file: str) -> list[types.CodeType]:
    """The module's code, with and without the running pytest's options: a cached file may date from other ones."""
    rewriting: Any = sys.modules.get("_pytest.assertion.rewrite")
    if rewriting is None:
        return []
    hooks = [hook for hook in sys.meta_path if isinstance(hook, rewriting.AssertionRewritingHook)]
    found = (_compiled(rewriting, text, file, config) for config in (None, *(hook.config for hook in hooks)))
    return [code for code in found if code is not None]


@functools.lru_cache(maxsize=32)
def _compiled(rewriting: Any, text: str, file: str, config: Any) -> types.CodeType | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
            rewriting.rewrite_asserts(tree, text.encode(), file, config)
            return compile(tree, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None
