"""The cases of operations, layers and deferred work again, under a budget that cuts everything into chunks."""

import pytest

from support.cases import attention, fusion, layers, rules
from support.shards import CopyingOffloader

SUITES = {
    "rules": (rules.CASES, ["directed"]),
    "layers": (layers.CASES, []),
    "attention": (attention.CASES, ["directed"]),
    "fusion": (fusion.CASES, []),
}
SETTINGS = [
    pytest.param((1, 1, 1), {"budget": 12_000, "offloader": CopyingOffloader}, id="one rank, copies"),
    pytest.param((1, 1, 1), {"budget": 4_000}, id="one rank, maps", marks=pytest.mark.long),
    pytest.param((1, 1, 1), {"budget": 60_000}, id="one rank, partly resident", marks=pytest.mark.long),
    pytest.param((2, 2, 2), {"budget": 12_000}, id="eight ranks", marks=pytest.mark.long),
]


@pytest.mark.parametrize(("suite", "name"), [(suite, name) for suite, (cases, _) in SUITES.items() for name in cases])
@pytest.mark.parametrize(("axes", "options"), SETTINGS)
def test_case_equals_pyg_under_a_budget(suite, name, axes, options):
    cases, arguments = SUITES[suite]
    cases.result(name, axes, *arguments, **options)  # It raises unless the values and gradients are PyG's.
