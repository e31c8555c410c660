"""The search for what a module holds."""

import torch

from lightning_scalegnn.batch import kept

IDS = torch.arange(3)


def step(batch):
    assert len(batch) == len(IDS)


def test_a_step_that_asserts_does_not_lead_the_search_into_pytest(monkeypatch):
    opened = []
    parts = kept._parts
    monkeypatch.setattr(kept, "_parts", lambda name, value: opened.append(name) or parts(name, value))
    assert [each.name for each in kept.kept_by({"step": step})] == ["IDS"]
    assert len(opened) < 5, opened[:9]
