"""Writes the tutorial's synthetic tables into the working folder: two exports of a shop's customers, and their calls.

A customer is more likely to leave on a cheap plan, with a low income, and among friends who are like that.
"""

import csv
from datetime import date, timedelta

import numpy as np

FIRST, LATER, GROUPS = 1500, 1800, 60
PLANS = ["basic", "family", "gold"]


def write(path: str, rows: list[dict[str, object]], columns: list[str]) -> None:
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


def main() -> None:
    rng = np.random.default_rng(0)
    group = rng.integers(GROUPS, size=LATER)
    wealth, plan = rng.normal(size=GROUPS)[group] + rng.normal(size=LATER), rng.integers(len(PLANS), size=LATER)
    of_group = np.bincount(group, wealth) / np.bincount(group)
    risk = 1.5 * (plan == 0) - 0.7 * wealth - of_group[group] + rng.normal(size=LATER) / 2
    customers = [
        {
            "customer": f"{number:05d}",
            "joined": date(2021, 1, 1) + timedelta(days=number),
            "plan": "student" if number >= FIRST and number % 10 == 0 else PLANS[plan[number]],
            "age": rng.integers(18, 80) if number % 12 else "",
            "income": f"{np.exp(10 + wealth[number]):.2f}" if number % 25 != 1 else "",
            "status": "left" if risk[number] > 1 else "stayed",
        }
        for number in range(LATER)
    ]
    callers = np.arange(LATER).repeat(4)
    pairs = [(caller, rng.choice(np.flatnonzero(group == group[caller]))) for caller in callers]
    calls = [{"call_id": row, "from": f"{u:05d}", "to": f"{v:05d}"} for row, (u, v) in enumerate(pairs)]
    earlier = [call for call, pair in zip(calls, pairs, strict=True) if max(pair) < FIRST]
    write("customers.csv", customers[:FIRST], list(customers[0]))
    write("calls.csv", earlier, list(calls[0]))
    write("later_customers.csv", customers[::-1], ["income", "plan", "customer", "age", "joined"])
    write("later_calls.csv", calls, list(calls[0]))


if __name__ == "__main__":
    main()
