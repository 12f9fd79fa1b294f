"""The manual's examples run, and its links lead somewhere.

The blocks of one page run in order, in one folder:

- A `python` block whose first line is `# name.py` is saved under that name.
- Any other `python` block is run, and may use the names of those before it. A comment after `print(...)` is a part of
  what it prints.
- A `console` block is one `$ command`, and then parts of the lines that it prints, in order. `...` skips lines.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md"]
BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
# The examples in the rules are tested with their explanations.
WITH_EXAMPLES = sorted(p for p in PAGES if re.search("```(python|console)", p.read_text("utf-8")) and p.stem != "rules")


def run_command(block):
    command, *expected = block.splitlines()
    program, *words = shlex.split(command.removeprefix("$ "))
    start = {"python": [sys.executable], "gradwright": [sys.executable, "-m", "gradwright"]}[program]
    printed = subprocess.run([*start, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    assert "Traceback" not in printed, printed
    lines = iter(printed.splitlines())
    for part in expected:
        assert part == "..." or any(part in line for line in lines), f"{command} lacks {part!r}:\n{printed}"


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # A page may save a file again within the second that Python's cache of bytecode can't see.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    names = {"__name__": "__main__"}
    for number, (language, block) in enumerate(BLOCK.findall(page.read_text("utf-8"))):
        if language == "console":
            run_command(block)
        elif language == "python" and (saved := re.match(r"# (\w+)\.py\n", block)):
            (tmp_path / f"{saved[1]}.py").write_text(block, "utf-8")
            monkeypatch.setitem(sys.modules, saved[1], None)
            del sys.modules[saved[1]]
        elif language == "python":
            path = tmp_path / f"block{number}.py"
            path.write_text(block, "utf-8")
            exec(compile(block, str(path), "exec"), names)
            printed = capsys.readouterr().out
            for text in re.findall(r"(?m)^ *print\(.*\)  # (.*)", block):
                assert text in printed, printed


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", BLOCK.sub("", page.read_text("utf-8"))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_paths_in_the_architecture_exist():
    files = [str(path) + "/" * path.is_dir() for top in ("src", "tests") for path in (ROOT / top).rglob("*")]
    for name in re.findall(r"`([\w/]+(?:/|\.py|\.inl|\.h))`", (ROOT / "docs/architecture.md").read_text("utf-8")):
        assert any(file.endswith(f"/{name}") for file in files), name


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
