import io
import math
import os
import re
import stat
from html.parser import HTMLParser

import pytest
from support import run_python

import gradwright as gw
from gradwright._findings.finding import Location
from gradwright._report.drawing import BOTTOM, LEFT, RIGHT, TOP, Drawing
from gradwright._report.files import check_writable, write_text
from gradwright._report.plot import Curve, Mark, Plot
from gradwright._report.terminal import show

MARKUP = '</title></style><script src="//x">"&'


def finding(severity="error", message="it is wrong", **more):
    return gw.Finding("leak", "GW201", severity, message, **more)


def test_text():
    report = gw.Report([finding(help="one\ntwo"), finding("note", "see this")], subject="Spike")
    assert repr(report) == (
        "error[GW201]: it is wrong\n  help: one\n        two\n\nnote[GW201]: see this\n\nSpike: 1 error, 1 note"
    )
    assert str(gw.Report()) == "no problems found"


def test_only_errors_and_warnings_are_raised():
    gw.Report([finding("note")]).raise_if_failed()
    with pytest.raises(gw.GradwrightError) as caught:
        gw.Report([finding("warning"), finding("note")]).raise_if_failed()
    assert caught.value.findings == [finding("warning")]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def report(tmp_path):
    class Plotted(gw.Report):
        def _plots(self):
            return [Plot(MARKUP, MARKUP, (Curve(MARKUP, [0, 1], [1, 2]),), (Mark(1, 0),))]

    source = tmp_path / "<b>.py"
    source.write_text(f"before = 1\nhere = '{MARKUP}'\nafter = 2\n")
    related = (Location(str(source), 3, MARKUP), Location("missing.py", 9))
    found = finding(message=MARKUP, cause=Location(str(source), 2), related=related, help=MARKUP, step=7, rank=1)
    return Plotted([found], subject=MARKUP)


def test_the_page_shows_the_source_and_keeps_text_as_text(report):
    page = Page(report.to_html())
    for text in ("before = 1", f"here = '{MARKUP}'", "step 7", "rank 1", "missing.py:9", "<b>.py:2"):
        assert text in page.text
    assert not [tag for tag, attributes in page.tags if tag in ("script", "link", "img") or "src" in attributes]


def test_marks_link_to_findings_also_where_reports_share_a_notebook(report):
    anchors = []
    for html in (report.to_html(), report._repr_html_(), report._repr_html_()):
        tags = Page(html).tags
        (link,) = [attributes["href"] for tag, attributes in tags if tag == "a"]
        assert link[1:] in [attributes.get("id") for _, attributes in tags]
        anchors.append(link)
    assert len(set(anchors)) == 3 and "<html" not in report._repr_html_()


def test_values_that_are_not_finite_are_gaps():
    ((_, path),) = Drawing(Plot("", "", (Curve("", range(6), [1, 2, math.nan, 3, math.inf, 4]),))).lines
    assert (path.count("M"), path.count("L")) == (3, 1)


@pytest.mark.parametrize("log", [True, False])
@pytest.mark.parametrize(
    "values", [[], [0.0], [5.0, 5.0], [math.nan], [1e-8, 1e38], [0, 1e-320, 1], [-1e308, 1e308, 1], [1e-200, 1e299]]
)
def test_any_values_stay_inside_the_frame(values, log):
    drawing = Drawing(Plot("", "", (Curve("", range(len(values)), values),), prefer_log=log))
    points = [(float(x), float(y)) for x, y in re.findall(r"[ML](\S+) ([^MLh]+)", drawing.lines[0][1])]
    assert all(LEFT <= x <= RIGHT and TOP <= y <= BOTTOM for x, y in points)
    assert 1 <= len(drawing.y_ticks) <= 8


def test_a_log_axis_is_used_only_for_positive_values_over_several_powers_of_ten():
    plots = [Plot("", "", (Curve("", [0, 1], y),), prefer_log=True) for y in ([1e-3, 1], [1, 2], [-1, 1e9])]
    assert [Drawing(plot).log for plot in plots] == [True, False, False]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_colour_is_for_terminals_and_the_users_escapes_are_not_obeyed(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    plain, terminal = io.StringIO(), Terminal()
    for stream in (plain, terminal):
        show("error[GW201]: [bold]\x1b[2J\r", stream)
    assert plain.getvalue() == "error[GW201]: [bold]\\x1b[2J\\r\n"
    assert terminal.getvalue().startswith("\x1b[1;31merror[GW201]") and "[bold]\\x1b[2J" in terminal.getvalue()


def test_a_stream_that_cannot_encode_the_text():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    show("θ", stream)
    assert stream.buffer.getvalue() == b"\\u03b8\n"


def test_a_write_keeps_the_link_and_the_mode(tmp_path):
    target, link = tmp_path / "report", tmp_path / "link"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target)
    write_text(link, "new")
    assert link.is_symlink() and target.read_text() == "new" and stat.S_IMODE(target.stat().st_mode) == 0o640


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "report").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(gw.GradwrightError, match="No space left"):
        write_text(tmp_path / "report", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_check_writable_creates_nothing(tmp_path):
    check_writable(tmp_path / "report")
    for path, reason in ((tmp_path, "it is a folder"), (tmp_path / "no" / "report", "there is no folder")):
        with pytest.raises(gw.GradwrightError, match=reason):
            check_writable(path)
    assert not list(tmp_path.iterdir())


def test_reports_do_not_import_torch():
    assert (
        run_python("import sys, gradwright; gradwright.Report().to_html(); print('torch' in sys.modules)") == "False\n"
    )


def test_code_in_a_message_is_set_as_code_and_stays_text():
    finding = gw.Finding("leak", "GW331", "warning", "`a<b>` grows", help="Write:\n    x = y < 1")
    page = gw.Report([finding]).to_html()
    assert "<code>a&lt;b&gt;</code> grows" in page
    assert "<code>x = y &lt; 1</code>" in page
