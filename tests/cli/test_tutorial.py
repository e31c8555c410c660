"""The commands of docs/tutorial.md, as they stand there."""

import csv
import re
import runpy
import shlex

import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from support import ROOT
from support.commands import in_fork, scalegnn


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder, outputs = tmp_path_factory.mktemp("tutorial"), []
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL)
    for line in "".join(blocks).replace("\\\n", "").splitlines():
        program, *words = shlex.split(line)
        if program == "python":
            assert in_fork(folder, lambda words=words: runpy.run_path(ROOT / words[0], run_name="__main__")).code == 0
        else:
            words = [str(next(folder.glob(word))) if "*" in word else word for word in words]
            outputs.append(scalegnn(folder, " ".join(words)).out)
    return folder, "".join(outputs)


def rows_of(path):
    with path.open() as file:
        return {row["customer"]: row for row in csv.DictReader(file)}


def test_it_learns_and_predicts_under_the_users_ids(done):
    folder, out = done
    customers, table = rows_of(folder / "customers.csv"), pq.read_table(folder / "predictions").to_pydict()
    assert dict(zip(table["id"], table["label"], strict=True)) == {id: row["status"] for id, row in customers.items()}
    assert float(re.findall(r"test_auroc[ │]+([\d.]+)", out)[-1]) > 0.92


def test_it_scores_a_later_export_with_new_nodes(done):
    folder, _ = done
    customers, table = rows_of(folder / "customers.csv"), pq.read_table(folder / "later").to_pylist()
    assert {row["id"] for row in table} == set(rows_of(folder / "later_customers.csv")) > set(customers)
    assert {row["prediction_label"] for row in table} == {"left", "stayed"}
    known = [
        (customers[row["id"]]["status"] == "left", row["prediction"][0]) for row in table if row["id"] in customers
    ]
    assert roc_auc_score(*zip(*known, strict=True)) > 0.92
    assert all(sum(row["prediction"]) == pytest.approx(1) for row in table)


def test_the_page_shows_the_tables_first_rows(done):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    for name in ("customers.csv", "calls.csv"):
        assert all(line in page for line in (done[0] / name).read_text().splitlines()[:3])
