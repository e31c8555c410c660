"""The add-ons give on sharded tensors what they give on whole ones. `make test-addons` installs them."""

import importlib.util
import re

import pytest

from support import simulated_ranks
from support.cases.addons import CASES, GATHERING, SHARDED, check_on_device
from support.simulated_cases import kept_grid

ADD_ONS = ("torch_scatter", "torch_sparse", "torch_cluster")
pytestmark = pytest.mark.skipif(not all(map(importlib.util.find_spec, ADD_ONS)), reason=f"needs {ADD_ONS}")
RUNS = {"one": ((1, 1, 1), None), "three": ((3, 1, 1), None), "four": ((1, 2, 2), None), "budget": ((2, 1, 1), 1 << 20)}
# These make operands on the host, or call an add-on on ordinary tensors, for which the simulated device has no code.
ON_THE_HOST = re.compile(r"torch\.(ones|full|tensor|arange)\(|\bk\b|tc\.")
ON_DEVICE = [name for name, (_, call) in SHARDED.items() if not ON_THE_HOST.search(call.replace(", k)", ")"))]


@pytest.mark.parametrize("name", SHARDED)
@pytest.mark.parametrize("run", RUNS)
def test_a_call_is_right_and_gathers_nothing(run, name):
    axes, budget = RUNS[run]
    assert CASES.result(name, axes, budget=budget) == {}


@pytest.mark.parametrize("name", GATHERING)
def test_a_call_that_gathers_is_right(name):
    assert CASES.result(name, (3, 1, 1), budget=None)


@pytest.mark.parametrize("name", ON_DEVICE)
def test_a_call_is_right_on_the_simulated_device(name):
    def check():
        build, call = SHARDED[name]
        return check_on_device(kept_grid((2, 1, 1), None), (build, call.replace(", k)", ")")))

    assert simulated_ranks.run(2, check, triton=False) == [{}, {}]
