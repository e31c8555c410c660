"""PyG's compiled add-ons on sharded tensors. None of them is needed, and none is imported here.

Their operators get rules. Their Python functions are patched where those would make a whole tensor on every rank. On
ordinary tensors all behave as before.
"""

import sys

import torch

from lightning_scalegnn.layers.addons import products, scatter, searches, sparse
from lightning_scalegnn.tensor.rules.registry import guarded
from lightning_scalegnn.tensor.sharded import RULES
from lightning_scalegnn.utils.patching import is_redirected, redirect

_MODULES = (products, scatter, searches, sparse)


def lower_addons() -> None:
    """At each run, for good: of the add-ons that have been imported, what their versions have."""
    for module in _MODULES:
        for name, rule in module.OPERATORS.items():
            namespace, _, name = name.partition("::")
            if (operator := getattr(getattr(torch.ops, namespace), name, None)) is not None:
                RULES[operator] = RULES[operator.default] = guarded(rule)
        for name, decorator in module.FUNCTIONS.items():
            function = _imported(name)
            if hasattr(function, "__code__") and not is_redirected(function, decorator):
                redirect(function, decorator)


def _imported(name: str) -> object:
    """What `module:attribute.attribute` names, or `None`."""
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    for attribute in path.split("."):
        found = getattr(found, attribute, None)
    return found
