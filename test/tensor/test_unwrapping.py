"""A compiled graph takes the parts of a layer's weight, and behaves as if it took the weight."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from mx_tensor import MXInferenceConfig, MXTensor, dequantize_, quantize_, to_mx


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.utils.counters.clear()
    torch.compiler.reset()


class Compiler:
    """aot_eager, noting the inputs of each graph, and those that a CUDA graph would copy on each call."""

    def __init__(self):
        self.packed, self.copied = [], []

    def __call__(self, graph, inputs):
        self.packed.append(sum(isinstance(t, MXTensor) for t in inputs))
        return aot_autograd(fw_compiler=self.forward, keep_inference_input_mutations=True)(graph, inputs)

    def forward(self, graph, inputs):
        if metadata := getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None):
            others = [t for i, t in enumerate(inputs) if i not in metadata.static_input_indices]
            self.copied.append([t.dtype for t in others if isinstance(t, torch.Tensor)])
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    def compile(self, function, **options):
        return torch.compile(function, backend=self, fullgraph=True, **options)


@pytest.fixture
def compiler():
    return Compiler()


def small_model(**config):
    model = nn.Sequential(nn.Linear(72, 64), nn.ReLU(), nn.Sequential(nn.Linear(64, 16, bias=False)))
    quantize_(model, MXInferenceConfig(**{"weight": "mxfp8_e4m3"} | config))
    return model


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_call_runs_no_method_of_a_weight_and_copies_no_part(mode, compiler, monkeypatch):
    model, x = small_model(activation="mxfp8"), torch.randn(3, 2, 72)
    compiled, want = compiler.compile(model), model(x)
    with mode():
        compiled(x)
        for name in ("__tensor_flatten__", "__torch_function__", "__torch_dispatch__"):
            monkeypatch.setattr(MXTensor, name, lambda *_, name=name: pytest.fail(name))
        got = compiled(x)
    assert torch.equal(got, want)
    assert (compiler.packed, compiler.copied) == ([0], [[torch.float32]])


def test_the_parts_of_a_parameter_outside_any_module_are_not_copied(compiler):
    weight, x = nn.Parameter(to_mx(torch.randn(8, 64), "mxfp4"), requires_grad=False), torch.randn(2, 64)
    assert torch.equal(compiler.compile(lambda x, w: F.linear(input=x, weight=w))(x, weight), F.linear(x, weight))
    assert (compiler.packed, compiler.copied) == ([0], [[torch.float32]])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("batch", [(), (0,), (5,), (2, 3)])
def test_results_and_gradients(batch, autocast, compiler):
    model, x = small_model(), torch.randn(*batch, 72, requires_grad=True)
    results = []
    for each in (compiler.compile(model), model):
        with torch.autocast("cpu", enabled=autocast):
            out = each(x)
        results.append((out, *torch.autograd.grad(out.sum(), (x, model[0].bias))))
    torch.testing.assert_close(*results)
    assert compiler.packed == [0]


def test_autocast_within_the_graph(compiler):
    def both(x):
        with torch.autocast("cpu"):
            narrow = model(x)
        return narrow, model(x)

    model, x = small_model(), torch.randn(3, 72)
    torch.testing.assert_close(compiler.compile(both)(x), both(x), rtol=0, atol=0)
    assert compiler.packed == [0]


def test_weights_of_any_size_share_a_dynamic_graph(compiler):
    compiled = compiler.compile(lambda x, w, b: F.linear(x, w, b), dynamic=True)
    for m, n in ((3, 5), (7, 9)):
        args = torch.randn(m, 4, 64), to_mx(torch.randn(n, 64), "mxfp4"), torch.randn(n)
        assert torch.equal(compiled(*args), F.linear(*args))
    assert compiler.packed == [0]


def assign_data(**config):
    def change(model):
        model[2][0].weight.data = small_model(**config)[2][0].weight

    return change


CHANGES = {
    "load": (lambda model: model.load_state_dict(small_model().state_dict()), 1),
    "assign": (lambda model: model.load_state_dict(small_model().state_dict(), assign=True), 1),
    "data": (assign_data(), 1),
    # These three leave every shape as it was.
    "data of another format": (assign_data(weight="mxfp8_e5m2"), 2),
    "data that casts its input": (assign_data(activation="mxfp4"), 2),
    "another format": (lambda m: m.load_state_dict(small_model(weight="mxint8").state_dict(), assign=True), 2),
    "dequantize": (dequantize_, 2),
}


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_a_changed_weight_is_used_and_the_old_one_is_freed(name, compiler):
    model, x, (change, graphs) = small_model(), torch.randn(3, 72), CHANGES[name]
    compiled, old = compiler.compile(model), weakref.ref(model[2][0].weight._data)
    # Dynamo skips some guards once they have passed.
    before = [compiled(x) for _ in range(3)][-1]
    change(model)
    got = compiled(x)
    assert torch.equal(got, model(x)) and (name == "dequantize" or not torch.equal(got, before))
    assert len(compiler.packed) == graphs
    gc.collect()
    assert (old() is None) == (name != "load")


def test_a_weight_that_is_thawed_gets_its_gradient(compiler):
    model, x = small_model(), torch.randn(3, 72)
    compiled, weight = compiler.compile(model), model[0].weight
    for _ in range(3):
        compiled(x)
    weight.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), weight) for each in (compiled, model)))
    assert compiler.packed == [0, 1]


def test_a_weight_that_the_graph_overwrites_stays_whole(compiler):
    def overwrite(x, weight, new):
        return F.linear(x, weight), F.linear(x, weight.copy_(new)), F.linear(x, weight)

    x, weight, new = torch.randn(2, 64), *(to_mx(torch.randn(8, 64), "mxfp4") for _ in range(2))
    want = F.linear(x, weight), F.linear(x, new), F.linear(x, new)
    torch.testing.assert_close(compiler.compile(overwrite)(x, weight, new), want, rtol=0, atol=0)
    assert compiler.packed == [2]


def test_a_weight_whose_alias_has_another_use_stays_whole(compiler):
    x, weight = torch.randn(2, 64), to_mx(torch.randn(8, 64), "mxfp4")
    got = compiler.compile(lambda w, alias: F.linear(x, w) + alias.sum())(weight, weight.detach())
    assert torch.equal(got, F.linear(x, weight) + weight.sum())
    assert compiler.packed == [2]


def with_tangent(x, weight):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, x * 2), weight)).tangent


OTHER_USES = {
    "tied": lambda x, w: F.linear(x + F.embedding(torch.arange(2), w), w),
    "packed input": lambda x, w: F.linear(w, w),
    "broadcast bias": lambda x, w: F.linear(x, w, x[0, :1]),
    "vmap": lambda x, w: torch.vmap(lambda row: F.linear(row, w))(x),
    "tangent": with_tangent,
    "checkpoint": lambda x, w: checkpoint(F.linear, x, w, use_reentrant=False),
}


@pytest.mark.parametrize("name", OTHER_USES)
def test_other_uses_get_the_whole_weight(name, compiler):
    args = torch.randn(2, 64), to_mx(torch.randn(8, 64), "mxfp4")
    torch.testing.assert_close(compiler.compile(OTHER_USES[name])(*args), OTHER_USES[name](*args))
    assert compiler.packed == [1]


def test_blocks_across_the_rows_stay_whole(compiler):
    args = torch.randn(2, 64), to_mx(torch.randn(32, 64), "mxfp4", axis=0)
    torch.testing.assert_close(compiler.compile(lambda x, w: F.linear(x, w))(*args), F.linear(*args))
    assert compiler.packed == [1]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_its_weights(strict):
    program = torch.export.export(small_model(), (torch.randn(3, 72),), strict=strict)
    assert "linear_on_parts" not in program.graph_module.code
    assert sum(isinstance(t, MXTensor) for t in program.state_dict.values()) == 2


@torch.no_grad()
def test_the_graph_is_cached_on_disk():
    model, x = small_model()[2], torch.randn(3, 64)
    for each in (model, copy.deepcopy(model)):
        torch.compiler.reset()
        assert torch.equal(torch.compile(each, fullgraph=True)(x), model(x))
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
