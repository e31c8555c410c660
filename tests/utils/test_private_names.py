"""What the package takes from inside its dependencies is checked when it starts."""

import re

import pytest
import torch
import torchmetrics

from lightning_scalegnn.session import patches
from lightning_scalegnn.utils import private_names
from support import ROOT


def test_a_missing_name_is_named_with_the_version(monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_Use_Count")
    with pytest.raises(ImportError, match=r"does not work with torch 2\.\d+.*lacks `torch._C._storage_Use_Count`"):
        private_names.require_all()


def test_every_private_name_that_is_imported_is_listed():
    listed = {f"{module}.{name}" for module, names in private_names.NAMES.items() for name in names.split()}
    source = "".join(path.read_text() for path in (ROOT / "lightning_scalegnn").rglob("*.py"))
    used = {name for name in re.findall(r"torch\._C\.[\w.]*\w", source) if not name.endswith("__")}
    for module, names in re.findall(r"^from ((?:torch\w*|lightning)\.[\w.]+) import (.+)$", source, re.MULTILINE):
        used |= {full for name in names.split(", ") if "._" in (full := f"{module}.{name}")}
    assert len(used) > 15
    assert {name for name in used if not any(known.startswith(name) for known in listed)} == set()


def test_a_patch_that_torch_passes_by_is_noticed():
    with pytest.raises(ImportError, match="passes its patch by"):
        vars(torch._C._FunctionBase)["apply"].__get__(None, patches._Probe)(torch.zeros(0))


def test_a_patch_that_torchmetrics_passes_by_is_noticed(monkeypatch):
    monkeypatch.setattr(torchmetrics.Metric, "sync", lambda self: None)
    with pytest.raises(ImportError, match="passes its patch by"):
        patches.patch_torchmetrics()
