"""The switch in `support/thresholds.py` knows every size threshold, and lowers them wherever a test runs."""

import ast
import json
import os
import subprocess
import sys

import pytest

from support import ROOT, thresholds

SMALL = 8  # The tests' graphs and layers exceed such a size as they are.

# Larger numbers that lead to no other code on a larger input. A module's name alone stands for all of its numbers.
NO_THRESHOLDS = {
    "limits, beyond which input is refused": """
        cli.task:MAX_CLASSES io.limits:MAX_LENGTH,MAX_IMPLIED_NODES io.memory:_MAX_CONSTANT
        io.tabular.categories:MAX_CATEGORIES io.tabular.files:MAX_LINE io.tabular.labels:MAX_CLASSES
        io.tabular.text:MAX_FIELD,MAX_COLUMNS planner.choice:_MOST_RANKS sampling.neighbour_options:_MOST
        layers.cell_list:_MOST_IMAGES,_KEY_BITS layers.radius:_PYGS_LIMIT
        tensor.sorting:LARGEST_SPAN
    """,
    "what is stored or shown, and how much of a file tells its format": """
        cli.info graph.store.summary:_MAX_CLASSES,_MAX_FEATURES graph.store.format:_INTEGERS io.formats:HEAD_BYTES
        io.tabular.layout:SAMPLE_ROWS,HEAD_SIZE,100000 comm.channel:_CALL_BYTES,4096
    """,
    "estimates and probes": """
        checking.cluster cli.plan comm.hierarchy:_PROBE_BYTES comm.hosts:_PROBE_BYTES graph.in_memory:_PROBED_ROWS
        io.limits:_BYTES_PER_NODE ops.tiled.tiling:_SORTING_BYTES,_LEAST_ENTRIES paging.offloader:_ROW_COPIES
        planner.cost planner.inputs:_UNKNOWN_WIDTH,node_rate,400000000 sampling.subgraph:_ENTRY_BYTES
        session.embeddings:_COPIES
        tensor.redistribute:_ORDER_BYTES dense.cpu:_ADDS_PER_NANOSECOND gpu.examples
    """,
    "times, counts of files, and defaults of arguments": """
        cli.demo comm.mpi.progress:_SPINS graph.store.format:_OPEN_FILES graph.walks:walk_length
        strategy.launch.descriptors strategy.launch.faults strategy.launch.launchers:_EXIT_SECONDS
        utils.atomic:_IDLE_SECONDS models.recommenders:1048576 io.tabular.parquet:65536
        comm.group:1000000000 datasets:8000 lazy.plan:_CACHED_PLANS utils.randomness:_LASTING_SEEDS
    """,
    "arithmetic, and the widths of dtypes": """
        activations graph.ownership:_KEY hashing io.npz:16777216 io.rounding:_EXACT io.tabular.cells:16777216
        neighbours.reference:NEVER,STEP_BITS permutation.reference:OUTSIDE,_MIN_BITS probing:NODE_BITS
        randomness.reference:LEVELS
        models.recommenders:_MIXERS utils.units attention.reference:LOWEST gpu.guard:_ABSENT
    """,
    "the hardware's lines, pages, vectors and tiles": """
        buffers:_HUGE_PAGE comm.mailbox:_ALIGNMENT paging.scratch:_ALIGNMENT lanes vectors
        fused.cpu:_PREFETCH_ELEMENTS product.cpu:_PREFETCH_BYTES randomness.cpu:_PREFETCH_ELEMENTS
        product.panels:WIDTH,_ROWS_AHEAD,_ENTRIES_AHEAD
        gpu.tiles gpu.guard:MOST_WIDTHS cut.gpu:_OPTIONS moments.gpu:_OPTIONS
        neighbours.gpu:_OPTIONS normalising.gpu:_OPTIONS permutation.gpu:_TILE randomness.gpu:_TILE
        walking.gpu:_TILE
    """,
    "the tiles of the kernels that a device samples with": """
        cut.gpu:_TILE growing.gpu:_TILE masks.gpu:_TILE neighbours.gpu:_TILE,_LEAST_PICKS normalising.gpu:_TILE
        transposing.gpu:_TILE
    """,
    "dates and their units": """
        graph.times:_FACTOR,_LARGE,_SLACK io.tabular.time_units io.tabular.times io.writer.held_out:_EARLIEST
        sampling.times
    """,
    "how far a search for mistakes goes, and ratios": """
        batch.kept batch.provenance:FOLLOWED_STEPS comm.journal:_WINDOW sampling.evaluation:_NODES_FOR_A_PAIR
        sampling.leaks:_PROBED,_PROBED_IN_DOUBT sampling.writes:PIECES_BEFORE_A_PASS,_PROBED_ROWS
    """,
    "how large a generated kernel may be, and its vectors": """
        formulas.elementwise:_LANES formulas.formula:CACHED formulas.instructions formulas.machine_code:_LONG
        formulas.packing tensor.rules.arithmetic:_LARGEST_WEIGHT
    """,
    "a second bound on a run that a lowered one makes shorter": "io.tabular.ids:33554432",
}


def value_of(node):
    """The number that an expression of literals comes to, or `None`."""
    parts = ast.walk(node)
    if not all(isinstance(part, ast.BinOp | ast.UnaryOp | ast.Constant | ast.operator | ast.unaryop) for part in parts):
        return None
    value = eval(ast.unparse(node)) if isinstance(node, ast.expr) and not isinstance(node, ast.Constant) else node
    value = getattr(value, "value", value)
    return value if type(value) in (int, float) else None


def numbers(node):
    if (value := value_of(node)) is not None:
        yield abs(value)
    else:
        for child in ast.iter_child_nodes(node):
            yield from numbers(child)


def sizes(scope):
    """The names of a module's and its classes' larger constants, and any size that is written into a function."""
    for statement in scope.body:
        if isinstance(statement, ast.ClassDef):
            yield from sizes(statement)
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            is_pairwise = isinstance(target, ast.Tuple) and isinstance(statement.value, ast.Tuple)
            pairs = zip(target.elts, statement.value.elts, strict=True) if is_pairwise else [(target, statement.value)]
            yield from (ast.unparse(name) for name, value in pairs if max(numbers(value), default=0) > SMALL)
        else:
            yield from (str(int(number)) for number in numbers(statement) if 1000 <= number <= 1 << 30)


def short(module):
    return module.partition(".")[2]


def test_every_threshold_is_in_the_switch():
    found = set()
    for package in (ROOT / "lightning_scalegnn", ROOT / "kernels" / "scalegnn_kernels"):
        for path in package.rglob("*.py"):
            module = ".".join(path.relative_to(package).with_suffix("").parts)
            found |= {(module, name) for name in sizes(ast.parse(path.read_text()))}
    tables = [*thresholds.LOWERED.items(), *thresholds.COMPILED.items()]
    known = {(short(module), name) for module, values in tables for name in values}
    others = set()
    for entry in " ".join(NO_THRESHOLDS.values()).split():
        module, _, names = entry.partition(":")
        others |= {(module, name) for name in names.split(",")} if names else {f for f in found if f[0] == module}
    assert sorted(found - known - others) == [], "Add each to support/thresholds.py, or else to NO_THRESHOLDS."
    assert sorted(others - found) == [], "These are gone."


def test_the_switch_names_nothing_that_is_gone():
    for module, values in [*thresholds.LOWERED.items(), *thresholds.COMPILED.items()]:
        folder = ROOT / "kernels" if module.startswith("scalegnn_kernels") else ROOT
        tree = ast.parse((folder / f"{module.replace('.', '/')}.py").read_text())
        assigned = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        assert values.keys() <= assigned, module


@pytest.mark.parametrize(
    "source", ["MIN_ROWS = 1 << 10", "A, MIN_ROWS = 2, 64", "class A:\n MIN_ROWS: int = 99", "MIN_ROWS = {'cpu': 2e6}"]
)
def test_a_new_threshold_is_found(source):
    assert list(sizes(ast.parse(f"{source}\ndef f(x):\n return len(x) > 2**20"))) == ["MIN_ROWS", "1048576"]


def test_lowering_reaches_where_a_threshold_was_imported_to_and_is_undone():
    from lightning_scalegnn.session import sharing
    from scalegnn_kernels import buffers, dense

    before = sharing.MIN_BYTES, buffers.MIN_BYTES, dense.function.MIN_BYTES
    with thresholds.lowered():
        assert (sharing.MIN_BYTES, buffers.MIN_BYTES, dense.function.MIN_BYTES) == (256, 64, 64)
    assert before == (sharing.MIN_BYTES, buffers.MIN_BYTES, dense.function.MIN_BYTES)


PROCESSES = """
import json, multiprocessing, subprocess, sys
from support import thresholds
thresholds.lower_if_asked()
READ = "[(kernels := __import__('scalegnn_kernels.dense')).dense.function.MIN_BYTES, kernels.dense.cpu._BLOCK_DEPTH]"
found = [json.loads(subprocess.check_output([sys.executable, "-c", f"print({READ})"]))]
for method in ("fork", "forkserver", "spawn"):
    with multiprocessing.get_context(method).Pool(1) as pool:
        found.append(pool.apply(eval, (READ,)))
print(found)
"""


@pytest.mark.long
def test_the_variable_reaches_every_kind_of_process():
    environment = os.environ | {"LOW_THRESHOLDS": "1"}
    output = subprocess.check_output([sys.executable, "-c", PROCESSES], env=environment, cwd=ROOT / "tests")
    assert json.loads(output) == [[64, 8]] * 4
