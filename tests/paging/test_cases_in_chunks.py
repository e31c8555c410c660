"""The cases of operations, layers and deferred work again, under a budget that cuts everything into chunks."""

import pytest

from support.cases import attention, fusion, layers, messages, rules
from support.shards import CopyingOffloader

SUITES = {
    "rules": (rules.CASES, ["directed"]),
    "layers": (layers.CASES, []),
    "attention": (attention.CASES, ["directed"]),
    "fusion": (fusion.CASES, []),
    "messages": (messages.CASES, []),
}
SETTINGS = {
    "one rank, copies": ((1, 1, 1), {"budget": 12_000, "offloader": CopyingOffloader}),
    "one rank, maps": ((1, 1, 1), {"budget": 4_000}),
    "one rank, partly resident": ((1, 1, 1), {"budget": 60_000}),
    "eight ranks": ((2, 2, 2), {"budget": 12_000}),
}
NAMES = [(suite, name) for suite, (cases, _) in SUITES.items() for name in cases]
QUICK = {("one rank, copies", *name) for name in NAMES[::3]}
SWEEP = [(setting, *name) for setting in SETTINGS for name in NAMES]


@pytest.mark.parametrize(
    ("setting", "suite", "name"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.long) for case in SWEEP],
)
def test_case_equals_pyg_under_a_budget(setting, suite, name):
    (cases, arguments), (axes, options) = SUITES[suite], SETTINGS[setting]
    cases.result(name, axes, *arguments, **options)  # It raises unless the values and gradients are PyG's.
