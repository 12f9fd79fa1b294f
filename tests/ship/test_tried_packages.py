"""The manual's table of packages is true."""

import pytest
from tried_packages import TRIED, documented, row


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(TRIED)), ids=[tried.title for tried in TRIED])
def test_the_documented_row(number, tmp_path):
    # The first column has a version, which may depend on Python's.
    assert row(TRIED[number], tmp_path).split("|")[2:] == documented()[1][number].split("|")[2:]
