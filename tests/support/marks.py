import importlib.util

import pytest

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")


def long(*values):
    """Parameters for `make test-long` alone."""
    return [pytest.param(value, marks=pytest.mark.long) for value in values]
