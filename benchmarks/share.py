"""Share: the memory of a whole-graph step on the largest of eight ranks, over one rank's."""

import dataclasses

from benchmarks import graphs, step
from benchmarks.harness import Options, Side


def run(options: Options) -> None:
    sides = [Side("one rank", step.measure, ranks=1)]
    for grid in ("auto", (2, 2, 2)):
        sides.append(Side(f"eight ranks, {grid}", step.measure, {"strategy": {"grid": grid}}, ranks=8))
    once = dataclasses.replace(options, rounds=1)  # The machine's noise does not reach memory.
    title = "Share: two steps on the whole synthetic graph, one round"
    stores = {"path": graphs.stored(graphs.synthetic(options.nodes)), "tiny": graphs.stored(graphs.tiny())}
    step.compare_steps(f"{title}, from a store", sides, once, share=1, steps=1, **stores)
    step.compare_steps(f"{title}, from a Data that every rank loads", sides, once, share=1, steps=1)
