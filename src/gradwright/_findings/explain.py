"""The explanation of each code. `gradwright explain` and docs/rules.md both come from `explanations/`."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from . import codes
from .errors import GradwrightError

_FOLDER = Path(__file__).parent / "explanations"
_PARTS = re.compile(
    r"# (?P<title>[^\n]+)\n(?P<text>.*?)"
    r"\n## Wrong\n\s*```python\n(?P<wrong>.*?)```\s*\n## Right\n\s*```python\n(?P<right>.*?)```\s*",
    re.DOTALL,
)
_INTRODUCTION = """\
# Rules

Every code that gradwright reports, with a wrong and a right example. `gradwright explain CODE` prints one.
GW1xx come from [shipping](shipping.md), GW2xx from [checking a Function](checking.md), and GW3xx from
[the doctor](doctor.md), which reports some GW2xx too. The examples assume `import torch` and `import gradwright as gw`.

<!-- Generated from _findings/explanations/ by: python -m gradwright._findings.explain > docs/rules.md -->
"""


@dataclass(frozen=True)
class Explanation:
    code: str
    title: str
    text: str
    wrong: str
    right: str

    def __str__(self) -> str:
        wrong, right = (textwrap.indent(example.rstrip(), "    ") for example in (self.wrong, self.right))
        return f"{self.code}: {self.title}\n\n{self.text}\n\nWrong:\n\n{wrong}\n\nRight:\n\n{right}"


def all_codes() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("GW*.md"))


def explanation(code: str) -> Explanation:
    name, known = code.strip().upper(), all_codes()
    if name not in known:
        raise GradwrightError(codes.USAGE(f"there is no code {code}", help=f"The codes are {', '.join(known)}."))
    parts = _PARTS.fullmatch((_FOLDER / f"{name}.md").read_text(encoding="utf-8"))
    assert parts is not None, f"{name}.md needs a title, a text, and one example under each of Wrong and Right"
    return Explanation(name, parts["title"], parts["text"].strip(), parts["wrong"], parts["right"])


def rules_page() -> str:
    rules = [explanation(code) for code in all_codes()]
    index = "".join(f"| [{rule.code}](#{rule.code.lower()}) | {rule.title} |\n" for rule in rules)
    sections = [
        f"## {rule.code}\n\n**{rule.title}**\n\n{rule.text}\n\n"
        f"Wrong:\n\n```python\n{rule.wrong}```\n\nRight:\n\n```python\n{rule.right}```\n"
        for rule in rules
    ]
    return "\n".join([_INTRODUCTION, f"| Code | Rule |\n|---|---|\n{index}", *sections])


if __name__ == "__main__":
    print(rules_page(), end="")
