"""Operations on sharded tensors against plain torch, values and gradients."""

import pytest

from support.cases.rules import CASES, GATHERED


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("axes", "graph"), [((1, 1, 1), "directed"), ((3, 1, 1), "directed"), ((2, 2, 2), "tiny")])
def test_operation_equals_torch(name, axes, graph):
    gathered = CASES.result(name, axes, graph)
    assert bool(gathered) == (name in GATHERED.splitlines()), gathered
