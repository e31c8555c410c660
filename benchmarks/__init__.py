"""Benchmarks, each a ratio to peers in the same run: `python -m benchmarks --help`.

A benchmark is one module with a function `run(options)`, listed in `__main__.BENCHMARKS`. It hands `harness.compare`
its sides: functions that each run in a fresh process and return a `Measurement` for each case. Peers import that
module too, in their own environments, so only NumPy and torch may be imported at its top.
"""

import os

# Huge pages for every side. Torch reads this once, and all processes of a benchmark inherit it.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
