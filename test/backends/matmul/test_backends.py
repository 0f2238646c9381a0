"""Every route computes the matmul of the dequantized operands."""

import oracle
import pytest
import torch
import torch.nn.functional as F
from layers import check_layer, quantized
from oracle import FLOAT_FORMATS, FORMATS

from mx_tensor import Format, MXTensor, Rounding
from mx_tensor.backends import linear
from mx_tensor.kernels.cpu.library import library
from mx_tensor.numerics.parts import Parts
from mx_tensor.numerics.settings import Settings


@pytest.fixture(
    params=[
        "cpu",
        "torch on a CPU",
        "torch",
        "portable",
        "dequantize",
        "scaled_mm",
        "dot_scaled",
        pytest.param("triton", marks=pytest.mark.gpu),
    ]
)
def route(request):
    """A device and a backend."""
    if request.param == "cpu" and (reason := library().missing_because):
        pytest.skip(reason)
    on_a_cpu = {"cpu": ("cpu", "cpu"), "torch on a CPU": ("cpu", "torch")}
    return on_a_cpu.get(request.param) or (request.getfixturevalue("kernel_device"), request.param)


@pytest.mark.parametrize(
    ("dtype", "block_size"),
    [(torch.float32, 32), (torch.bfloat16, 16), (torch.float16, 128), (torch.float64, 32)],
    ids=str,
)
@pytest.mark.parametrize("fmt", FORMATS)
def test_plain_route_over_several_tiles(fmt, block_size, dtype):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((3, 2100), (300, 2100), (300,)))
    check_layer(x, weight, fmt, "cpu", bias, block_size=block_size, backend="torch")


@pytest.mark.parametrize("m", [2, 40])
@pytest.mark.parametrize(
    ("fmt", "activation", "dtype"),
    [
        ("mxfp8_e4m3", "mxfp8_e4m3", torch.bfloat16),
        ("mxfp8_e5m2", "mxfp6_e2m3", torch.float16),
        ("mxfp6_e2m3", "mxfp8_e5m2", torch.bfloat16),
        ("mxfp6_e3m2", "mxfp6_e3m2", torch.float16),
        ("mxfp4", "mxfp4", torch.bfloat16),
    ],
    ids=str,
)
def test_activations_are_quantized_on_every_route(fmt, activation, dtype, m, route):
    if route[1] == "dot_scaled":
        fmt, activation = (
            name.replace("mxfp6_e2m3", "mxfp4").replace("mxfp6_e3m2", "mxfp8_e5m2") for name in (fmt, activation)
        )
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((m, 300), (45, 300), (45,)))
    check_layer(x, weight, fmt, route[0], bias, activation, backend=route[1])


@pytest.mark.parametrize("backend", ["dequantize", "scaled_mm"])
@pytest.mark.parametrize(("block_size", "k"), [(16, 200), (128, 200), (32, 16500)])
def test_other_block_sizes_and_long_rows(block_size, k, backend, kernel_device):
    x, weight = torch.randn(3, k).bfloat16(), torch.randn(16, k).bfloat16()
    check_layer(x, weight, "mxfp6_e2m3", kernel_device, None, "mxfp8_e4m3", block_size, backend)


@pytest.mark.parametrize(
    ("fmt", "backend"),
    [(fmt, "scaled_mm") for fmt in FLOAT_FORMATS]
    + [pytest.param(fmt, "triton_fp8", marks=pytest.mark.gpu) for fmt in ("mxfp4", "mxfp8_e4m3")],
)
def test_rows_that_span_too_far_to_fold(fmt, backend, kernel_device):
    """Each huge block meets zeros, so that a row's result rests on its small blocks alone."""
    # The interpreter is slow, so there only one format gets more marked rows than a tile holds.
    rows = 2100 if kernel_device == "cuda" else 150 if fmt == "mxfp4" else 12
    k = 320 if (fmt, backend) == ("mxfp8_e4m3", "triton_fp8") else 300
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((rows, k), (40, k), (40,)))
    x[:, 32:64] = weight[:, :32] = 0
    x[::2, :32] *= 2.0 ** torch.randint(5, 25, (rows // 2, 1))
    weight[::7, 32:64] *= 2**20
    got, want = check_layer(x, weight, fmt, kernel_device, bias, "mxfp8_e4m3", backend=backend)
    for dim in (0, 1):
        assert ((got.cpu() - want).norm(dim=dim) / want.norm(dim=dim)).max() < 5e-3


def layer_on(route, weight):
    return quantized(weight.bfloat16(), None, route[0], activation="mxfp8", backend=route[1])


def run(layer, x):
    return layer(x.to(layer.weight.device, torch.bfloat16)).cpu()


@pytest.mark.parametrize("m", [1, 33])
@pytest.mark.subnormals
def test_worked_examples(m, route):
    if route[0] == "cuda":
        torch.full((1 << 19,), 0xFF, dtype=torch.uint8, device="cuda")  # freed at once, for the route to reuse
    assert run(layer_on(route, torch.ones(33, 96)), torch.ones(m, 96)).eq(96).all()
    if route[0] == "cpu" and m > 1:
        return  # The rest is slow to interpret, and there one kernel serves any number of rows.
    rows = 33 if route[0] == "cuda" else 2
    tiny, huge = torch.full((rows, 96), 2.0**-127), torch.full((rows, 96), 2.0**127)
    assert run(layer_on(route, tiny), huge[:m]).eq(96).all()
    assert run(layer_on(route, huge), tiny[:m]).eq(96).all()
    steep, mask = (
        torch.tensor(blocks).repeat_interleave(32).repeat(rows, 1) for blocks in ([2.0**20, 1, 0], [0.0, 1, 1])
    )
    assert run(layer_on(route, mask), steep[:m]).eq(32).all()
    assert run(layer_on(route, steep), mask[:m]).eq(32).all()


@pytest.mark.parametrize("m", [3, 33])
def test_nan_reaches_exactly_the_outputs_that_depend_on_it(m, route):
    layer, x = layer_on(route, torch.ones(33, 90)), torch.ones(m, 90)
    x[1, 40] = torch.inf
    layer.weight.scale.view(torch.uint8)[4, 2] = 255
    layer.weight.qdata.view(torch.uint8)[20, 7] = 0x7F
    layer.weight.qdata.view(torch.uint8)[30, 95] = 0xFF  # padding, which nothing depends on
    want = torch.full((m, 33), 90.0, dtype=torch.bfloat16)
    want[1] = want[:, 4] = want[:, 20] = torch.nan
    oracle.assert_identical(run(layer, x), want)


@pytest.mark.parametrize(("fmt", "code", "value"), [("mxfp8_e4m3", 0xFF, torch.nan), ("mxfp8_e5m2", 0x7C, torch.inf)])
def test_special_codes_alone_reach_the_output(fmt, code, value, route):
    layer = quantized(torch.ones(33, 96).bfloat16(), None, route[0], weight=fmt, activation="mxfp8", backend=route[1])
    layer.weight.qdata.view(torch.uint8)[1, 7] = code
    oracle.assert_identical(run(layer, torch.ones(1, 96))[0, :2], torch.tensor([96, value]).bfloat16())


@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 64), (3, 0, 64), (3, 16, 0)])
def test_empty_matmul_is_the_bias(m, n, k, route):
    layer = quantized(torch.ones(n, k).half(), torch.ones(n).half(), route[0], activation="mxfp8", backend=route[1])
    assert layer(torch.ones(m, k, device=route[0]).half()).tolist() == [[1] * n] * m


def test_plain_route_never_holds_the_whole_weight():
    weight = MXTensor.from_parts(torch.zeros(4096, 2048).byte(), torch.zeros(4096, 128).byte(), "mxfp4", torch.float32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        linear.linear(torch.ones(4, 4096), weight._parts, None, Settings(weight.format, backend="torch"))
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 4096 * 4096 * 4 / 16


@pytest.mark.gpu
@pytest.mark.parametrize("data", ["signed", "positive", "outliers"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_accuracy_and_same_bits_at_full_width(dtype, data):
    x, weight = torch.randn(600, 4096), torch.randn(256, 4096) / 64
    if data == "positive":
        x, weight = x.abs(), weight.abs()
    if data == "outliers":
        x[:, ::500] *= 1000
    cases = [(1, None, "auto"), (16, None, "auto"), (300, None, "auto"), (600, None, "dequantize")]
    if dtype != torch.float32:
        cases += [
            (40, None, "portable"),
            *((600, "mxfp8_e4m3", name) for name in ("dot_scaled", "scaled_mm", "triton_fp8")),
        ]
    for m, activation, backend in cases:
        operands = x[:m].to(dtype), weight.to(dtype), "mxfp4", "cuda", None, activation, 32, backend
        assert torch.equal(check_layer(*operands)[0], check_layer(*operands)[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "backend"),
    [
        (1, "triton"),
        (16, "triton"),
        (1000, "triton_fp8"),
        (8000, "scaled_mm"),
        (16, "portable"),
        (300, "dot_scaled"),
        (300, "torch"),
    ],
)
def test_no_host_sync_and_safe_on_streams_and_in_graphs(m, backend):
    layer = quantized(
        torch.randn(4096, 4096).bfloat16() / 64, None, "cuda", weight="mxfp4", activation="mxfp8", backend=backend
    )
    inputs = torch.randn(4, m, 4096, device="cuda").bfloat16()
    inputs[1, 0, :32] *= 2**20
    want = [layer(layer(x)) for x in inputs]
    torch.cuda.synchronize()
    got = []
    for x in inputs:
        with torch.cuda.stream(torch.cuda.Stream()):
            got.append([layer(layer(x)) for _ in range(10)][-1])
    torch.cuda.synchronize()
    # A host sync would fail the capture.
    graph, static = torch.cuda.CUDAGraph(), inputs[0].clone()
    with torch.cuda.graph(graph):
        out = layer(layer(static))
    for x, on_stream, expected in zip(inputs, got, want, strict=True):
        static.copy_(x)
        graph.replay()
        assert torch.equal(out, expected)
        assert torch.equal(on_stream, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("large", ["weight", "input", "output"])
@pytest.mark.parametrize("backend", ["triton", "dequantize", "scaled_mm", "triton_fp8", "portable", "dot_scaled"])
def test_more_than_2_to_the_31_elements(backend, large):
    long = 2**19 + 64
    m, n, k = {"weight": (16, 2 * long, 4096), "input": (long, 16, 4096), "output": (long, 4096, 128)}[large]
    x, weight = torch.randn(16, k).bfloat16(), torch.randn(16, k).bfloat16()
    x[-1, :32] *= 2**16  # for the repair
    want = oracle.round_trip(x, "mxfp8_e4m3").double() @ oracle.round_trip(weight, "mxfp4").double().T
    # Only the last 16 rows of each operand hold anything.
    parts = [F.pad(part.cuda(), (0, 0, n - 16, 0)) for part in oracle.quantize(weight, "mxfp4")]
    settings = Settings(Format.mxfp4, 32, Format.mxfp8_e4m3, Rounding.FLOOR, backend)
    got = linear.linear(F.pad(x.cuda(), (0, 0, m - 16, 0)), Parts(*parts), None, settings)
    oracle.assert_matmul(got[-16:-1, -16:], want[:-1])
    oracle.assert_matmul(got[-1:, -16:], want[-1:])
    assert not got[:-16].any()
    del got, parts
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("m", [1, 16, 600])
def test_on_a_gpu_that_is_not_current(m):
    operands = torch.randn(m, 256).bfloat16(), torch.randn(64, 256).bfloat16(), "mxfp4", "cuda:1", None, "mxfp8_e4m3"
    for _ in range(2):
        assert check_layer(*operands)[0].device == torch.device("cuda:1")
