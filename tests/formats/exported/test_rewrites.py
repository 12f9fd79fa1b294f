"""Operators that PyTorch's tracer can't follow are exported in another form."""

import pytest
import torch
from exported_support import assert_exports
from support import rand


@pytest.mark.parametrize("statistic", [torch.corrcoef, lambda x: torch.cov(x, correction=0), lambda x: x[0].cov()])
def test_covariance_and_correlation(statistic):
    assert_exports(lambda x: statistic(x), (rand(3, 6, dtype=torch.float64),), (rand(4, 9, dtype=torch.float64),))
