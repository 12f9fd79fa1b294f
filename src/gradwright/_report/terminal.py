"""Text for a terminal."""

import re
from typing import TextIO

# Control characters but tab and newline, and those that reverse the direction of text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLES = (
    (r"(?m)^error\[\w+\]", "bold red"),
    (r"(?m)^warning\[\w+\]", "bold yellow"),
    (r"(?m)^note\[\w+\]", "bold blue"),
    (r"(?m)(?<=\| )\^+$", "red"),
    (r"(?m)^  (help:|-->)", "cyan"),
)


def neutral(text: str) -> str:
    """`text` with each character that a terminal would obey spelled as an escape."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def show(text: str, stream: TextIO) -> None:
    """Print `text` and a newline, in colour if `stream` is a terminal."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    text = neutral(text).encode(encoding, "backslashreplace").decode(encoding)
    if not (hasattr(stream, "isatty") and stream.isatty()):
        stream.write(text + "\n")
        stream.flush()
        return
    from rich.console import Console
    from rich.text import Text

    styled = Text(text)
    for pattern, style in _STYLES:
        styled.highlight_regex(pattern, style)
    Console(file=stream, soft_wrap=True, force_jupyter=False).print(styled)
