"""Transformer: Two ranks and Share for the graph transformer, and the planner's grid on a sparse and a dense graph."""

import dataclasses

from benchmarks import graphs, slow_link, step
from benchmarks.harness import Options, Side

SMALL = 1 / 16  # of the nodes


def run(options: Options) -> None:
    two_ranks(options)
    share(options)
    grids(options)


def two_ranks(options: Options) -> None:
    sides = [Side("one rank", step.measure, ranks=1), Side("two ranks", step.measure, ranks=2)]
    step.compare_steps("Transformer: samples of a quarter of the synthetic graph", sides, options, model="transformer")


def share(options: Options) -> None:
    sides = [Side("one rank", step.measure, ranks=1), Side("eight ranks", step.measure, ranks=8)]
    stores = {"path": graphs.stored(graphs.synthetic(options.nodes)), "tiny": graphs.stored(graphs.tiny())}
    title, once = (
        "Transformer: two steps on the whole synthetic graph, one round",
        dataclasses.replace(options, rounds=1),
    )
    step.compare_steps(title, sides, once, share=1, steps=1, model="transformer", **stores)


def grids(options: Options) -> None:
    sparse = {"path": graphs.stored(graphs.synthetic(options.nodes)), "share": SMALL}
    dense = {"path": graphs.stored(graphs.synthetic(round(SMALL * options.nodes))), "share": 1}
    for name, work in (("a sixteenth of the synthetic graph", sparse), ("a whole synthetic graph of that size", dense)):
        print(f"\n# Transformer on {name}")
        slow_link.compare_grids([], None, options, model="transformer", **work)
        slow_link.on_link(options, slow_link.compare_grids, model="transformer", **work)
