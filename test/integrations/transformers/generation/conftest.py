import types

import pytest

pytest.importorskip("transformers")


class Uncaptured:
    """Runs the step in place of a replay."""

    def __init__(self, lane, step, table):
        self.step, self.logits = step, step(table.clone())

    def launch(self, table, logits):
        logits.copy_(self.step(table.clone()))

    def wait(self):
        pass


@pytest.fixture
def graph_device(kernel_device, monkeypatch):
    """The GPU. Or else the CPU, where all runs but the graph itself, with the kernels interpreted."""
    if kernel_device == "cpu":
        from mx_tensor import kernels
        from mx_tensor.integrations.transformers.generation import engine, survey

        monkeypatch.setattr(engine, "Graph", Uncaptured)
        monkeypatch.setattr(engine, "Lane", lambda device: types.SimpleNamespace(device=device))
        monkeypatch.setattr(survey, "why_not_on", lambda device: None)
        monkeypatch.setattr(survey, "why_not_capturable", lambda experts: None)
        monkeypatch.setattr(kernels.attention, "sm_count", lambda device: 1)
    return kernel_device
