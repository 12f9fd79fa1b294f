"""`pytest --gradwright`, and the marker: the doctor watches a test, and `check` runs on the Functions that it calls.

pytest imports this in every run. Until a test is to be watched, it imports nothing more and patches nothing.
"""

from __future__ import annotations

from collections.abc import Generator, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pytest

from ._findings.errors import GradwrightError
from ._findings.finding import Finding

if TYPE_CHECKING:
    from ._doctor.attendant import Attendant

_OPTIONS = {"deep": False, "check": True, "ignore": ()}


@dataclass(frozen=True)
class _Found:
    """What a test's watch has found. It is kept on the test, until pytest asks for the report."""

    findings: list[Finding]
    # The same, with those as notes for which PyTorch raised. A test that passes has caught that.
    if_passed: list[Finding]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gradwright")
    group.addoption("--gradwright", action="store_true", help="watch each test, and check the Functions that it calls")
    parser.addini("gradwright_ignore", "codes whose findings fail no test", type="args")
    parser.addini("gradwright_packages", "installed packages that are your own code", type="args")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "gradwright(deep=False, check=True, ignore=()): watch this test, and check the Functions that it calls",
    )
    if codes := config.getini("gradwright_ignore"):
        from ._findings.ignoring import Ignored

        try:
            Ignored(codes)
        except GradwrightError as error:
            raise pytest.UsageError(f"gradwright_ignore: {error.findings[0].message}") from None


def _attendant(item: pytest.Item) -> Attendant:
    from ._doctor.attendant import Attendant
    from ._doctor.ledger import Ledger
    from ._doctor.settings import Settings
    from ._findings import codes
    from ._findings.ignoring import Ignored

    options: dict[str, Any] = dict(_OPTIONS)
    ignored = set(item.config.getini("gradwright_ignore"))
    # From the module's to the test's own.
    for marker in reversed(list(item.iter_markers("gradwright"))):
        if marker.args or not marker.kwargs.keys() <= _OPTIONS.keys():
            raise GradwrightError(codes.USAGE("the marker takes only the keywords deep, check and ignore"))
        options |= marker.kwargs
        ignored |= Ignored(marker.kwargs.get("ignore", ())).codes
    packages = tuple(item.config.getini("gradwright_packages"))
    settings = Settings(1 if options["deep"] else None, bool(options["check"]), tuple(ignored), packages=packages)
    attendant = Attendant(Ledger(item.nodeid, settings, quiet=True), settings)

    def is_expected() -> bool:
        from ._doctor.expected import inside_raises

        return inside_raises(attendant.user)

    attendant.ledger.is_expected = is_expected
    return attendant


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    if not (item.config.getoption("gradwright") or item.get_closest_marker("gradwright")):
        yield
        return
    from ._doctor.attendant import current_ledger
    from ._doctor.tracebacks import clean

    try:
        # Under `gradwright doctor -m pytest`, that watch has the findings.
        attendant = None if current_ledger() else _attendant(item)
    except GradwrightError as usage:
        attendant, vars(item)["_gradwright"] = None, _Found(usage.findings, usage.findings)
    if attendant is None:
        yield
        return
    with attendant.attending():
        outcome = yield
    error = outcome.excinfo and outcome.excinfo[1]
    if error:
        attendant.crashed(error)
        clean(error)
    # The calls of Functions that have passed their check in an earlier test.
    passed: set[Hashable] = vars(item.config).setdefault("_gradwright_passed", set())
    attendant.finish(in_haste=isinstance(error, KeyboardInterrupt | pytest.skip.Exception), passed=passed)
    findings = attendant.ledger.report.findings
    attendant.ledger.excuse_the_raised()
    vars(item)["_gradwright"] = _Found(findings, attendant.ledger.report.findings)


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    """It wraps pytest's own hook most closely, so that `xfail` sees a finding as the test's failure."""
    report = (yield).get_result()
    found: _Found | None = vars(item).pop("_gradwright", None) if call.when == "call" else None
    if found is None or report.skipped:
        return
    findings = found.if_passed if report.passed else found.findings
    grave = [finding for finding in findings if finding.severity != "note"]
    if grave and report.passed:
        call.excinfo = _failure(grave)
        report.outcome, report.longrepr = "failed", item.repr_failure(call.excinfo)
    elif findings:
        report.sections.append(("gradwright", "\n\n".join(map(str, grave or findings))))


def _failure(findings: list[Finding]) -> pytest.ExceptionInfo[BaseException]:
    with pytest.raises(pytest.fail.Exception) as caught:
        pytest.fail("\n\n".join(map(str, findings)), pytrace=False)
    return caught
