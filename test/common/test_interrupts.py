"""Ctrl-C and SIGTERM, at each line in turn of the code that overrides something in a model."""

import gc
import os
import signal
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch import nn

from mx_tensor import MXInferenceConfig, MXTensor, dequantize_, quantize_, sensitivity
from mx_tensor.common import interrupts
from mx_tensor.common.interrupts import interrupts_deferred
from mx_tensor.workflow.layers.holders import Holder

STUDY = ("calibration/overrides", "calibration/hooks", "workflow/calibrated")
FILES = (*STUDY, "interrupts", "replacement", "contextlib", "hooks", "grad_mode")
X = torch.linspace(-1, 1, 17 * 16).view(17, 16)
FP4 = MXInferenceConfig(weight="mxfp4", block_size=16)
pytestmark = pytest.mark.filterwarnings("ignore:.*no gradient reaches")


@pytest.fixture(autouse=True)
def raising_handlers():
    before = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


class Counting(nn.Module):
    """Writes to one buffer, and replaces another along with the attribute that describes it."""

    def __init__(self):
        super().__init__()
        self.calls, self.table, self.length = nn.Buffer(torch.zeros(())), nn.Buffer(torch.ones(1, 1)), 1

    def forward(self, x):
        self.calls += 1
        if len(x) > self.length:
            self.table, self.length = torch.ones(len(x), 1), len(x)
        return x * self.table


def small_model():
    model = nn.Sequential(nn.Sequential(nn.Linear(16, 4), Counting(), nn.Dropout().eval()))
    model[0].register_forward_hook(lambda *_: None)
    return model


def state_of(model):
    tensors = [
        (name, id(t), t.tolist(), t.requires_grad, t.grad) for name, t in model.state_dict(keep_vars=True).items()
    ]
    hooks = [[*m._forward_hooks, *m._forward_pre_hooks, *m._forward_pre_hooks_with_kwargs] for m in model.modules()]
    return tensors, hooks, [m.training for m in model.modules()], model[0][1].length


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return handlers, torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()


def endings(names):
    return tuple(f"/{name}.py".replace("/", os.sep) for name in names)


def traced(call, at_line):
    def on_line(frame, event, _):
        if event == "line":
            at_line((frame.f_code.co_filename, frame.f_lineno))
        return on_line

    previous, names = sys.gettrace(), endings(FILES)
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.endswith(names) else None)
    try:
        # Raising from a tracer within `except` leaves Python handling that exception for good, but not past a generator.
        next(call() for _ in "1")
    finally:
        sys.settrace(previous)


def moments_in(call):
    """The first and the last time that each line runs."""
    seen = Counter()
    traced(call, lambda place: seen.update([place]))
    return [(place, count) for place, total in seen.items() for count in {1, total}]


def interrupt(call, moment, number):
    """Gives the KeyboardInterrupt, whose traceback keeps whatever was cut short from being collected."""
    seen = Counter()

    def at_line(place):
        seen[place] += 1
        if (place, seen[place]) == moment:
            signal.raise_signal(number)

    with pytest.raises(KeyboardInterrupt) as caught:
        traced(call, at_line)
    return caught


@pytest.mark.parametrize(
    ("work", "number"),
    [
        (lambda model: quantize_(model, FP4, calibration=[X], calibration_device="cpu"), signal.SIGINT),
        (lambda model: sensitivity(model, [X], "mxfp4"), signal.SIGTERM),
    ],
    ids=["calibration", "sensitivity"],
)
def test_the_model_is_unchanged_or_wholly_converted_wherever_a_signal_lands(work, number, request):
    done, process, outcomes = small_model(), process_state(), Counter()
    work(small_model())
    # A collection is then quick.
    gc.freeze()
    request.addfinalizer(gc.unfreeze)
    moments = moments_in(lambda: work(done))
    assert all(any(place[0].endswith(ending) for place, _ in moments) for ending in endings(STUDY))
    for moment in moments:
        model = small_model()
        before = state_of(model)
        caught = interrupt(lambda model=model: work(model), moment, number)
        now = state_of(model)
        del caught
        gc.collect()
        is_packed = isinstance(model[0][0].weight, MXTensor)
        assert state_of(model) == now and process_state() == process, moment
        assert (now[0][is_packed:], now[1:]) == (before[0][is_packed:], before[1:]), moment
        assert not is_packed or not moment[0][0].endswith(endings(STUDY))
        outcomes[is_packed] += 1
    assert outcomes[False] > 200


def test_dequantizing_is_not_left_half_done(monkeypatch):
    quantize_(model := nn.Sequential(nn.Linear(16, 4), nn.Linear(16, 4)), FP4)
    replace = Holder.replace
    monkeypatch.setattr(Holder, "replace", lambda *args: (replace(*args), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        dequantize_(model)
    assert not any(isinstance(layer.weight, MXTensor) for layer in model)


def test_a_second_ctrl_c_does_not_cut_the_cleanup_short():
    cleaned = []

    def work():
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            signal.raise_signal(signal.SIGINT)
            cleaned.append("inner")

    with pytest.raises(KeyboardInterrupt), interrupts_deferred() as gate:
        try:
            gate.interruptible(work)
            cleaned.append("went on")
        finally:
            signal.raise_signal(signal.SIGINT)
            cleaned.append("outer")
    assert cleaned == ["inner", "outer"]


def test_each_deferred_signal_arrives_at_the_end():
    events = []
    signal.signal(signal.SIGTERM, lambda *_: events.append("SIGTERM"))
    with pytest.raises(KeyboardInterrupt), interrupts_deferred():
        with interrupts_deferred():
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGINT)
        events.append("finished")
    assert events == ["finished", "SIGTERM"]


@pytest.mark.parametrize(("step", "printed"), [("end()", "finished\n"), ("gate.interruptible(end)", "")])
def test_sigterm_without_a_handler_still_ends_the_process(step, printed):
    program = f"""
import runpy, signal
end = lambda: signal.raise_signal(signal.SIGTERM)
with runpy.run_path({interrupts.__file__!r})["interrupts_deferred"]() as gate:
    {step}
    print("finished", flush=True)
print("survived")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (-signal.SIGTERM, printed)
