"""The package's and the tests' imports follow the layout in docs/architecture.md."""

import ast
import re

from support import ROOT

PACKAGE = ROOT / "lightning_scalegnn"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_the_documented_list():
    section = (ROOT / "docs" / "architecture.md").read_text().partition("## The code")[2].partition("###")[0]
    rows = [re.findall(r"`(\w+)(?:/|\.py)`", line.split("|")[1]) for line in section.splitlines() if line[:3] == "| `"]
    depth = {name: number for number, names in enumerate(rows) for name in names}
    upwards = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        used = [name.split(".")[1] for name in imports(path) if name.startswith("lightning_scalegnn.")]
        if not own.startswith("__"):
            upwards += [f"{path} imports {name}" for name in used if depth[name] < depth[own]]
    assert upwards == []


def test_a_session_imports_no_lightning():
    used = {name for path in (PACKAGE / "session").rglob("*.py") for name in imports(path)}
    assert "torch.nn" in used
    assert not {name.partition(".")[0] for name in used} & {"lightning", "lightning_fabric", "pytorch_lightning"}
    assert not [name for name in used if name.startswith("lightning_scalegnn.loaders.datamodule")]


def test_no_test_imports_another():
    found = [(path, name) for path in (ROOT / "tests").rglob("*.py") for name in imports(path) if "test_" in name]
    assert found == []


def test_the_kernels_import_neither_lightning_nor_pyg():
    used = {name.partition(".")[0] for path in (ROOT / "kernels").rglob("*.py") for name in imports(path)}
    assert "torch" in used and not used & {"lightning", "lightning_scalegnn", "pytorch_lightning", "torch_geometric"}


def test_layers_tables_and_batches_reach_offloading_only_through_the_executor():
    folders = ("batch", "embedding", "layers", "loaders", "models")
    paths = [path for folder in folders for path in (PACKAGE / folder).rglob("*.py")]
    found = [path for path in paths for name in imports(path) if name.startswith("lightning_scalegnn.paging")]
    assert paths and found == []


def test_each_public_class_has_a_name_of_its_own():
    paths = [*PACKAGE.rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]
    definitions = [node for path in paths for node in ast.parse(path.read_text()).body]
    names = [node.name for node in definitions if isinstance(node, ast.ClassDef) and not node.name.startswith("_")]
    assert len(names) > 100
    assert sorted({name for name in names if names.count(name) > 1}) == []
