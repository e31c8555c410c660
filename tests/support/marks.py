import importlib.util

import pytest

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")


def long(*values):
    """Parameters for `make test-long` alone."""
    return [pytest.param(value, marks=pytest.mark.long) for value in values]


def sweep(names, quick):
    """Parametrize `grid` and `name` by each key of `quick` and each name. `make test` runs those that it lists."""
    assert all(set(listed) <= set(names) for listed in quick.values())
    cases = [
        pytest.param(grid, name, id=f"{name} on {grid}", marks=() if name in listed else pytest.mark.long)
        for grid, listed in quick.items()
        for name in names
    ]
    return pytest.mark.parametrize(("grid", "name"), cases)
