"""Text for a terminal."""

from typing import TextIO

from .._findings.text import neutral

_STYLES = (
    (r"(?m)^error\[\w+\]", "bold red"),
    (r"(?m)^warning\[\w+\]", "bold yellow"),
    (r"(?m)^note\[\w+\]", "bold blue"),
    (r"(?m)(?<=\| )\^+$", "red"),
    (r"(?m)^  (help:|-->)", "cyan"),
)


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
