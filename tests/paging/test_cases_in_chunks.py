"""The tables of operations, layers and deferred work again, under a budget that cuts everything into chunks."""

import pytest
import test_attention
import test_fusion
import test_layers
import test_rules

from support.shards import CopyingTier

TABLES = {
    "rules": (test_rules.TABLE, ["directed"]),
    "layers": (test_layers.TABLE, []),
    "attention": (test_attention.TABLE, ["directed"]),
    "fusion": (test_fusion.TABLE, []),
}
SETTINGS = [
    pytest.param((1, 1, 1), {"budget": 12_000, "tier": CopyingTier}, id="one rank, copies"),
    pytest.param((1, 1, 1), {"budget": 4_000}, id="one rank, maps", marks=pytest.mark.long),
    pytest.param((1, 1, 1), {"budget": 60_000}, id="one rank, partly resident", marks=pytest.mark.long),
    pytest.param((2, 2, 2), {"budget": 12_000}, id="eight ranks", marks=pytest.mark.long),
]


@pytest.mark.parametrize(
    ("table", "name"), [(kind, name) for kind, (table, _) in TABLES.items() for name in table.cases]
)
@pytest.mark.parametrize(("axes", "options"), SETTINGS)
def test_case_equals_pyg_under_a_budget(table, name, axes, options):
    cases, arguments = TABLES[table]
    cases.result(name, axes, *arguments, **options)  # It raises unless the values and gradients are PyG's.
