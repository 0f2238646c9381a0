"""A rotated tensor stands for its values, whatever is done with it."""

import copy
import io
import pickle
from pathlib import Path

import oracle
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from layers import Dispatched, quantized
from oracle import assert_identical

import mx_tensor
from mx_tensor import MXInferenceConfig, MXTensor, has_nan, on_fallback, to_mx
from mx_tensor.backends import ops
from mx_tensor.workflow.weights import cast_weight

FIXTURES = Path(__file__).parents[1] / "fixtures"


def rotated(x, size=64, fmt="mxfp4", axis=-1, **fields):
    return cast_weight(x, axis % x.ndim, MXInferenceConfig(weight=fmt, hadamard=size, **fields))


def assert_near(got, want):
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=2e-6 * want.abs().max().item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [16, 32, 64, 128])
def test_the_rotation_is_sylvesters_in_the_specified_order(size, dtype, device):
    x = (torch.randn(3, 256) * 2.0 ** torch.randint(-10, 5, (3, 256))).to(dtype)
    assert_identical(ops.rotate(x.to(device), size), oracle.butterflies(x, size))
    torch.testing.assert_close(ops.rotate(x.double().to(device), size).cpu(), oracle.rotate(x, size))


@pytest.mark.parametrize(("fmt", "size"), [("mxfp4", 16), ("mxfp6_e2m3", 128), ("nvfp4", 32)])
def test_the_parts_are_rotated_and_the_values_are_not(fmt, size):
    x = torch.randn(5, 256)
    t, want = rotated(x, size, fmt), oracle.rotated_round_trip(x, fmt, "rne", size)
    assert_near(t.dequantize(), want)
    assert_near(rotated(x.T, size, fmt, axis=0).dequantize(), want.T)
    parts = {"qdata": t.qdata, "scale": t.scale, "format": fmt, "dtype": t.dtype, "tensor_scale": t.tensor_scale}
    assert_near(MXTensor.from_parts(**parts).dequantize(), oracle.rotate(want, size))
    assert_identical(MXTensor.from_parts(**parts, hadamard=t.hadamard).dequantize(), t.dequantize())


def test_values_saturate():
    t = to_mx(torch.full((1, 32), 2.0**15), "mxfp4")
    t = MXTensor.from_parts(t.qdata, t.scale, "mxfp4", torch.float16, hadamard=32)
    assert t.tolist() == [[65504.0] + [0.0] * 31]


WHOLE_GROUPS = {
    "rows": lambda t: t[1:, ::2],
    "columns": lambda t: t[..., 64:],
    "transpose": lambda t: t.permute(2, 0, 1).contiguous(),
    "heads": lambda t: t.view(12, 2, 64),
    "gather": lambda t: t[torch.tensor([2, 0])],
    "split and joined": lambda t: torch.cat(t.split(64, 2)[::-1], 2),
    "stack": lambda t: torch.stack([t[2], t[0]]),
    "deepcopy": copy.deepcopy,
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
}
ACROSS_GROUPS = {
    "a block": lambda t: t[..., 32:64],
    "the first block": lambda t: t[..., :32],
    "narrow heads": lambda t: t.view(12, 4, 32),
    "split and joined": lambda t: torch.cat(t.split(32, 2)[::-1], 2),
    "lookup": lambda t: F.embedding(torch.tensor([3, 1]), t[0]),
    "pickled view": lambda t: pickle.loads(pickle.dumps(t[..., 32:96])),
}


@pytest.mark.parametrize("name", WHOLE_GROUPS)
def test_what_keeps_groups_whole_stays_packed(name):
    t = rotated(torch.randn(3, 4, 128))
    with on_fallback("raise"):
        got = WHOLE_GROUPS[name](t)
    assert got.hadamard == 64 and got._spec.window is None
    assert_identical(got.dequantize(), WHOLE_GROUPS[name](t.dequantize()))


@pytest.mark.parametrize("name", ACROSS_GROUPS)
def test_what_cuts_groups_keeps_the_values(name):
    t = rotated(torch.randn(3, 4, 128))
    assert_identical(ACROSS_GROUPS[name](t) + 0, ACROSS_GROUPS[name](t.dequantize()) + 0)


def test_tensors_with_other_rotations_are_not_mixed_up():
    x = torch.randn(4, 128)
    tensors = [rotated(x), rotated(x, 32), to_mx(x, "mxfp4", "rne")]
    assert_identical(torch.cat(tensors), torch.cat([t.dequantize() for t in tensors]))
    for source in (tensors[1], tensors[2], x):
        target = rotated(torch.zeros(4, 128)).copy_(source)
        assert_near(target.dequantize(), oracle.rotated_round_trip(source + 0, "mxfp4", "rne", 64))
    assert_identical(tensors[2].copy_(tensors[0]).dequantize(), oracle.round_trip(tensors[0] + 0, "mxfp4", "rne"))


def test_writes_take_whole_groups():
    t, x = rotated(torch.randn(4, 128)), torch.randn(4, 64)
    before = t.dequantize()
    t[:, 64:] = x
    assert_near(t.dequantize(), torch.cat([before[:, :64], oracle.rotated_round_trip(x, "mxfp4", "rne", 64)], 1))
    with pytest.raises(RuntimeError, match="cannot write through a view that cuts across"):
        t[:, :32] = x[:, :32]
    # Under the tensor scale as they are, but eight times as large once rotated.
    t = rotated(torch.randn(4, 128), fmt="nvfp4")
    with pytest.raises(RuntimeError, match="too large for the tensor scale"):
        t[:, 64:] = torch.ones(4, 64)


def test_nan_spreads_over_its_group():
    t = rotated(torch.randn(2, 128))
    t._scale[0, 0] = 255
    assert t.dequantize().isnan().sum() == 64
    assert [bool(has_nan(view)) for view in (t, t[:, 40:50], t[:, 70:80], t[1])] == [True, True, False, False]


def test_a_packed_input_is_not_cast_again():
    x, weight = torch.randn(3, 64), torch.randn(5, 64)
    for a, b in ((to_mx(x, "mxfp4"), rotated(weight)), (rotated(x), to_mx(weight, "mxfp4"))):
        oracle.assert_matmul(F.linear(a, b), a.dequantize().double() @ b.dequantize().double().T)


def run_watched(layer, x):
    with Dispatched():
        return layer(x)


def run_checkpointed(layer, x):
    with torch.autograd.graph.save_on_cpu():
        return layer(x)


def run_exported(layer, x):
    torch.export.save(torch.export.export(layer, (x.detach(),)).run_decompositions(), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()(x)


WAYS = {
    "eager": lambda layer, x: layer(x),
    "dispatched": run_watched,
    "saved by a hook": run_checkpointed,
    "compiled": lambda layer, x: torch.compile(layer, backend="aot_eager", fullgraph=True)(x),
    "exported": run_exported,
    "stacked": lambda layer, x: torch.bmm(x.expand(2, -1, -1), torch.stack([layer.weight] * 2).mT)[1] + layer.bias,
}


@pytest.mark.parametrize(("way", "activation"), [*((way, "mxfp4") for way in WAYS), ("eager", None)])
def test_a_layer_and_its_gradient(way, activation):
    dense, bias, x, grad = torch.randn(24, 128), torch.randn(24), torch.randn(5, 128), torch.randn(5, 24)
    layer = quantized(dense, bias, weight="mxfp4", activation=activation, hadamard=64)
    weight = oracle.rotated_round_trip(dense, "mxfp4", "rceil", 64)
    inputs = x.double() if activation is None else oracle.rotated_round_trip(x, activation, "rceil", 64)
    got = WAYS[way](layer, x.requires_grad_())
    oracle.assert_matmul(got, inputs @ weight.T + bias)
    oracle.assert_matmul(torch.autograd.grad(got, x, grad)[0], grad.double() @ weight)


def test_an_exported_program_names_the_rotation_in_the_format():
    """A release without rotations refuses that, where it would drop an argument that its op lacks."""
    program = torch.export.export(quantized(torch.randn(4, 64), hadamard=32), (torch.ones(2, 64),)).run_decompositions()
    [node] = program.graph.find_nodes(op="call_function", target=ops.linear)
    assert node.args[4] == "mxfp8_e4m3+hadamard32"


def saved_tensors():
    """What the fixtures of version 3 hold."""
    x = torch.arange(2 * 4 * 64).view(2, 4, 64).float().remainder(23) - 9
    return {
        "matrix": rotated(x[0].T.bfloat16(), 32, axis=0, activation="mxfp4"),
        "stack": rotated(x, 64, "nvfp4"),
        "plain": to_mx(x[1], "mxfp4"),
    }


def test_files_of_version_3_open():
    for got in (
        torch.load(FIXTURES / "tensors_v3.pt"),
        safetensors.torch.load_file(FIXTURES / "save_file_v3.safetensors"),
    ):
        for name, t in saved_tensors().items():
            assert got[name]._spec == t._spec
            assert_identical(got[name].dequantize(), t.dequantize())
    config = pickle.loads((FIXTURES / "config_v3.pkl").read_bytes())
    assert config == MXInferenceConfig(weight="mxfp4", activation="mxfp4", hadamard=32)


@pytest.mark.parametrize(("size", "version"), [(None, 1), (32, 3)])
def test_only_a_rotation_needs_version_3(size, version, tmp_path):
    mx_tensor.save(layer := quantized(torch.randn(4, 64), hadamard=size), tmp_path / "file")
    with safetensors.safe_open(tmp_path / "file", "pt") as file:
        assert file.metadata()["mx_tensor"].startswith(f'{{"version": {version},')
    assert layer.weight.__reduce_ex__(2)[1][0]["version"] == version
    assert (b"_with_hadamard" in pickle.dumps(MXInferenceConfig(hadamard=size))) == bool(size)


def test_messages():
    t = rotated(torch.ones(2, 96), 32, activation="mxfp4")
    file = safetensors.torch.save({"t": t})
    messages = [repr(t)]
    for mistake in (
        lambda: MXInferenceConfig(hadamard=24),
        lambda: MXInferenceConfig(hadamard=True),
        lambda: MXTensor.from_parts(t.qdata, t.scale, "mxfp4", hadamard=64),
        lambda: safetensors.torch.load(file.replace(b'hadamard\\": 32', b'hadamard\\": 64')),
    ):
        with pytest.raises(ValueError) as error:
            mistake()
        messages.append(str(error.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
MXTensor(mxfp4, shape=(2, 96), dtype=torch.float32, device='cpu', axis=1, block_size=32, hadamard=32, activation=mxfp4/rne)
hadamard must be 16, 32, 64 or 128, or None for no rotation, not 24
hadamard must be 16, 32, 64 or 128, or None for no rotation, not True
hadamard=64 rotates whole groups, and 96 values are not a multiple of 64
cannot read t: hadamard=64 rotates whole groups, and 96 values are not a multiple of 64. The file is damaged, or needs a newer mx_tensor""",
    )
