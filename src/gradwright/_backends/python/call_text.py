"""The string that describes a call in the `python` back end. Reading it needs no torch, and runs nothing."""

import base64
import json
import re
from collections.abc import Sequence
from typing import Any

from ..._findings import codes
from ..._findings.errors import GradwrightError

FORMAT = 1
PREFIX = "gradwright-python:"
PATTERN = re.compile(rf"{PREFIX}[A-Za-z0-9_=-]+")
_KEYS = ("module", "name", "code", "local", "templates", "overwritten", "without_gradient", "differentiable")


def described(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(base64.urlsafe_b64decode(text.removeprefix(PREFIX)))
        if fields["format"] <= FORMAT:
            return {key: fields[key] for key in _KEYS}
    except (ValueError, LookupError, TypeError) as error:
        raise GradwrightError(codes.FILE(f"a Python operator is damaged: {error}", help="Copy it again.")) from None
    raise GradwrightError(codes.FILE("this model was written by a newer gradwright", help="Upgrade gradwright."))


def check_importable(texts: Sequence[str]) -> None:
    for fields in map(described, texts):
        if fields["local"]:
            message = f"another process can't import {fields['module']}.{fields['name']}, which this model runs"
            advice = "Define the Function at the top level of a module, other than the script that you run."
            raise GradwrightError(codes.FILE(message, help=advice))
