import pytest

from lightning_scalegnn.io.tabular import files, parquet


@pytest.fixture(params=[False, True], ids=["whole", "in-chunks"])
def chunks(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(files, "CHUNK", 5)
        monkeypatch.setattr(parquet, "BATCH_ROWS", 1)
