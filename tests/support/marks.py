import pytest


def long(*values):
    """Parameters for `make test-long` alone."""
    return [pytest.param(value, marks=pytest.mark.long) for value in values]
