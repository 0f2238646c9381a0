import dataclasses
import functools
import random
import types

import pytest
import torch
from expecttest import assert_expected_inline
from layers import quantized

from mx_tensor import Format, explain_route, to_mx
from mx_tensor.backends import linear
from mx_tensor.backends.common.architectures import KNOWN, Architecture, architecture_named
from mx_tensor.backends.common.hardware import Hardware, hardware_of
from mx_tensor.backends.matmul.backend import Backend
from mx_tensor.backends.routing import BACKENDS, choose_grouped, choose_route
from mx_tensor.kernels.common import heuristics
from mx_tensor.numerics.settings import Matmul, Settings

HOPPER = Hardware(name="NVIDIA H100", architecture=KNOWN["sm_90"])
E4M3, E5M2, FP6, FP4 = Format.mxfp8_e4m3, Format.mxfp8_e5m2, Format.mxfp6_e2m3, Format.mxfp4
NVFP4 = Format.nvfp4


def layer(m=1, n=4096, k=4096, dtype=torch.bfloat16, weight=FP4, activation=None, has_bias=False, **settings):
    return Matmul(m, n, k, dtype, Settings(weight, activation=activation, **settings), has_bias)


def test_routes_on_hopper():
    fp8 = Format.mxfp8_e4m3
    changes = [
        {},
        {"m": 16, "activation": fp8},
        {"m": 1024, "activation": fp8},
        {"m": 8192},
        {"m": 8192, "activation": fp8},
        {"m": 8192, "activation": Format.mxint8},
        {"block_size": 64},
        {"dtype": torch.float32},
        {"dtype": torch.float64},
    ]
    assert_expected_inline(
        "\n".join(str(choose_route(layer(**c), HOPPER)) for c in changes),
        """\
triton: with this many rows, it is cheapest to decode the weight in registers
triton: with this many rows, it is cheapest to decode the weight in registers
triton_fp8: with this many rows, it is cheapest to fold the weight in registers, for the fp8 tensor cores
dequantize: with this many rows, decoding the weight once is cheapest, and the fp8 matmul needs MX activations
scaled_mm: with this many rows, fp8 tensor cores repay folding the scales into e4m3
dequantize: with this many rows, decoding the weight once is cheapest, and mxint8 does not fit the fp8 matmul's e4m3
dequantize: the fused kernel takes blocks of 32, not 64
dequantize: the tensor-core kernels take bfloat16 or float16 inputs, not float32
torch: the kernels do not compute in float64""",
    )


def test_a_small_layer_keeps_the_route_that_spares_the_host(monkeypatch):
    small, large = layer(512, 1024), layer(8192, 1024)
    assert [choose_route(each, HOPPER).backend for each in (small, large)] == ["triton", "dequantize"]
    monkeypatch.setattr("mx_tensor.backends.matmul.costs.HOST_MARGIN", 0)
    assert choose_route(small, HOPPER).backend == "dequantize"


def card(architecture):
    return Hardware(name="a GPU", architecture=architecture_named(architecture))


def test_routes_on_every_architecture():
    pairs = [(FP4, None), (E4M3, None), (E4M3, E4M3), (FP4, FP4), (FP4, E4M3), (E5M2, E5M2), (FP6, FP6)]
    lines = []
    for name in [*KNOWN, "sm_87", "gfx1100", "sm_75", "sm_130", "gfx1030"]:
        groups = {}
        for weight, activation in pairs:
            matmuls = (layer(m=m, weight=weight, activation=activation) for m in (1, 32, 256, 8192))
            routes = " ".join(f"{choose_route(matmul, card(name)).backend:10}" for matmul in matmuls)
            groups.setdefault(routes, []).append(" x ".join(str(f).split("_")[-1] for f in (weight, activation) if f))
        lines += [
            f"{name:8} {routes} {', '.join(names) if len(groups) > 1 else 'all'}" for routes, names in groups.items()
        ]
    assert_expected_inline(
        "\n".join(lines),
        """\
sm_80    triton     portable   dequantize dequantize mxfp4, mxfp4 x mxfp4, mxfp4 x e4m3, e2m3 x e2m3
sm_80    portable   portable   dequantize dequantize e4m3, e4m3 x e4m3, e5m2 x e5m2
sm_86    triton     portable   dequantize dequantize mxfp4, mxfp4 x mxfp4, mxfp4 x e4m3, e2m3 x e2m3
sm_86    portable   portable   dequantize dequantize e4m3, e4m3 x e4m3, e5m2 x e5m2
sm_89    triton     portable   dequantize dequantize mxfp4, e4m3
sm_89    triton     portable   dequantize scaled_mm  e4m3 x e4m3, mxfp4 x mxfp4, mxfp4 x e4m3, e5m2 x e5m2, e2m3 x e2m3
sm_90    triton     triton     triton     dequantize mxfp4, e4m3
sm_90    triton     triton     triton     scaled_mm  e4m3 x e4m3, mxfp4 x mxfp4, mxfp4 x e4m3, e5m2 x e5m2, e2m3 x e2m3
sm_100   triton     portable   dequantize dequantize mxfp4, e4m3, e2m3 x e2m3
sm_100   triton     scaled_mm  scaled_mm  scaled_mm  e4m3 x e4m3, mxfp4 x mxfp4
sm_100   triton     portable   dot_scaled dot_scaled mxfp4 x e4m3, e5m2 x e5m2
sm_103   triton     portable   dequantize dequantize mxfp4, e4m3, e2m3 x e2m3
sm_103   triton     scaled_mm  scaled_mm  scaled_mm  e4m3 x e4m3, mxfp4 x mxfp4
sm_103   triton     portable   dot_scaled dot_scaled mxfp4 x e4m3, e5m2 x e5m2
sm_120   triton     portable   dequantize dequantize mxfp4, e4m3, e2m3 x e2m3
sm_120   triton     scaled_mm  scaled_mm  scaled_mm  e4m3 x e4m3
sm_120   triton     portable   dot_scaled dot_scaled mxfp4 x mxfp4, mxfp4 x e4m3, e5m2 x e5m2
sm_121   triton     portable   dequantize dequantize mxfp4, e4m3, e2m3 x e2m3
sm_121   triton     scaled_mm  scaled_mm  scaled_mm  e4m3 x e4m3
sm_121   triton     portable   dot_scaled dot_scaled mxfp4 x mxfp4, mxfp4 x e4m3, e5m2 x e5m2
gfx90a   portable   portable   dequantize dequantize all
gfx942   portable   portable   dequantize dequantize all
gfx950   portable   portable   dequantize dequantize mxfp4, e4m3, e2m3 x e2m3
gfx950   portable   scaled_mm  scaled_mm  scaled_mm  e4m3 x e4m3, mxfp4 x mxfp4
gfx950   portable   portable   dot_scaled dot_scaled mxfp4 x e4m3, e5m2 x e5m2
gfx1200  portable   portable   dequantize dequantize all
gfx1201  portable   portable   dequantize dequantize all
sm_87    portable   portable   dequantize dequantize all
gfx1100  portable   portable   dequantize dequantize all
sm_75    torch      torch      torch      torch      all
sm_130   torch      torch      torch      torch      all
gfx1030  torch      torch      torch      torch      all""",
    )


def test_reasons_on_other_architectures():
    large = functools.partial(layer, m=8192, weight=E4M3, activation=E4M3)
    cases = [(name, large()) for name in ("sm_80", "sm_89", "sm_100", "gfx942", "gfx1201", "sm_130")] + [
        ("sm_89", large(dtype=torch.float16)),
        ("sm_100", large(n=4090)),
        ("sm_100", large(weight=FP4, activation=FP4, dtype=torch.float16)),
        ("sm_100", large(weight=FP6)),
        ("sm_120", large(weight=FP4, activation=FP4)),
        ("gfx950", large(k=2880)),
        ("gfx950", large(has_bias=True)),
        ("gfx90a", layer()),
    ]
    assert_expected_inline(
        "\n".join(f"{name}, {choose_route(p, card(name))}" for name, p in cases),
        """\
sm_80, dequantize: with this many rows, decoding the weight once is cheapest, and sm_80 has no matrix instructions for e4m3
sm_89, scaled_mm: with this many rows, fp8 tensor cores repay folding the scales into e4m3
sm_100, scaled_mm: the matrix instructions apply the block scales
gfx942, dequantize: with this many rows, decoding the weight once is cheapest, and the e4m3 of gfx942 is the fnuz kind, not that of MX
gfx1201, dequantize: with this many rows, decoding the weight once is cheapest, and scales are folded into e4m3 only on Ada and Hopper
sm_130, torch: there are no kernels for sm_130
sm_89, dequantize: with this many rows, decoding the weight once is cheapest, and on sm_89, the fp8 matmul takes only bfloat16 inputs
sm_100, dot_scaled: the matrix instructions apply the block scales, but torch's block-scaled matmul takes multiples of 16 output and 32 input features
sm_100, dot_scaled: the matrix instructions apply the block scales, but torch's mxfp4 matmul gives only bfloat16
sm_100, dequantize: with this many rows, decoding the weight once is cheapest, and the block-scaled matmul takes fp8 and fp4, not mxfp6_e2m3
sm_120, dot_scaled: the matrix instructions apply the block scales, but on sm_120, torch's block-scaled matmul takes only mxfp8_e4m3 x mxfp8_e4m3
gfx950, dot_scaled: the matrix instructions apply the block scales, but torch's block-scaled matmul takes multiples of 32 output and 128 input features
gfx950, dot_scaled: the matrix instructions apply the block scales, but on gfx950, torch's mxfp8_e4m3 matmul takes no bias
gfx90a, portable: with this many rows, it is cheapest to widen the weight to 16 bits in the kernel""",
    )


def test_forcing_what_a_device_lacks():
    messages = []
    for name, backend in [
        ("sm_80", "scaled_mm"),
        ("gfx942", "dot_scaled"),
        ("sm_120", "triton_fp8"),
        ("sm_75", "portable"),
    ]:
        with pytest.raises(RuntimeError) as error:
            choose_route(layer(weight=E4M3, activation=E4M3, backend=backend), card(name))
        messages.append(str(error.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
backend "scaled_mm" cannot serve mxfp8_e4m3 x mxfp8_e4m3 on a GPU (sm_80): sm_80 has no matrix instructions for e4m3. Use backend="auto", or one that can: "torch", "triton", "dequantize", "portable".
backend "dot_scaled" cannot serve mxfp8_e4m3 x mxfp8_e4m3 on a GPU (gfx942): gfx942 has no block-scaled matrix instructions. Use backend="auto", or one that can: "torch", "triton", "dequantize", "portable".
backend "triton_fp8" cannot serve mxfp8_e4m3 x mxfp8_e4m3 on a GPU (sm_120): our fp8 kernel needs Hopper's wgmma instructions. Use backend="auto", or one that can: "torch", "triton", "dequantize", "scaled_mm", "portable", "dot_scaled".
backend "portable" cannot serve mxfp8_e4m3 x mxfp8_e4m3 on a GPU (sm_75): there are no kernels for sm_75. Use backend="auto", or one that can: "torch".""",
    )


def test_any_route_that_is_picked_or_suggested_can_be_forced():
    generator = random.Random(0)
    for _ in range(1000):
        m, n, k = (int(2 ** generator.uniform(0, 10)) * generator.choice([0, 1, 1, 32, 128]) for _ in range(3))
        dtype = generator.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
        formats = generator.choice(list(Format)), generator.choice([None, *Format])
        matmul = functools.partial(layer, m, n, k, dtype, *formats, block_size=generator.choice([32, 32, 32, 64]))
        hardware = card(generator.choice([*KNOWN, "sm_87", "sm_130"]))
        names = [choose_route(matmul(), hardware).backend]
        try:
            choose_route(matmul(backend=generator.choice(list(BACKENDS))), hardware)
        except RuntimeError as error:
            names += str(error).split("one that can: ")[1].split('"')[1::2]
        assert [choose_route(matmul(backend=name), hardware).backend for name in names] == names


@pytest.mark.parametrize(
    ("hip", "build", "want"),
    [
        ("7.0", "", KNOWN["gfx942"]),
        (None, "-DUSE_MSLK", KNOWN["sm_100"]),
        (None, "", dataclasses.replace(KNOWN["sm_100"], torch_block_scaled=(E4M3,))),
    ],
)
def test_the_architecture_is_read_from_the_device(hip, build, want, monkeypatch):
    sizes = {"memory_clock_rate": 0, "memory_bus_width": 0, "multi_processor_count": 100}
    properties = types.SimpleNamespace(name="a GPU", major=10, minor=0, gcnArchName="gfx942:sramecc+:xnack-", **sizes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (10, 0))
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.__config__, "show", lambda: build)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert hardware_of.__wrapped__(torch.device("cuda", 0)).architecture == want


def test_an_unknown_architecture_has_nothing():
    assert architecture_named("sm_130") == Architecture("sm_130")
    assert architecture_named("sm_87") == Architecture("sm_87", triton=True)


def test_sm_121_takes_dot_scaled_only_under_a_triton_that_has_its_instructions(monkeypatch):
    sizes = {"memory_clock_rate": 0, "memory_bus_width": 0, "multi_processor_count": 48}
    properties = types.SimpleNamespace(name="a GPU", **sizes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 1))
    monkeypatch.setattr(torch.version, "hip", None)
    triton = pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    matmuls = [layer(m=8192, weight=f, activation=f, block_size=f.scale_type.block_size) for f in (E4M3, FP4, NVFP4)]
    for version, backend in [("3.10.0+git1", "dot_scaled"), ("3.7.1", "dequantize")]:
        monkeypatch.setattr(triton, "__version__", version)
        spark = hardware_of.__wrapped__(torch.device("cuda", 0))
        assert [choose_route(matmul, spark).backend for matmul in matmuls] == ["scaled_mm", backend, backend]
    assert "needs Triton 3.8 or later" in choose_route(matmuls[1], spark).reason
    with pytest.raises(RuntimeError, match=r"on sm_121, Triton's block-scaled matmul needs Triton 3\.8 or later"):
        choose_route(layer(activation=FP4, backend="dot_scaled"), spark)


def test_slower_memory_favours_the_kernel_that_writes_no_folded_weight():
    matmul = layer(1024, 14336, activation=E4M3)
    cards = (dataclasses.replace(HOPPER, bandwidth=bandwidth) for bandwidth in (4.8e12, 3.35e12))
    assert [choose_route(matmul, card).backend for card in cards] == ["scaled_mm", "triton_fp8"]


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_bandwidth_of_a_hopper_gpu_is_read_in_the_right_units():
    assert 1.5e12 < hardware_of(torch.device("cuda", 0)).bandwidth < 6e12


def test_tiles_fit_an_sm_and_every_slice_of_split_k_has_work():
    generator = random.Random(0)
    for _ in range(500):
        bits, (m, n, k) = generator.choice([4, 6, 8]), (int(2 ** generator.uniform(0, 17)) for _ in range(3))
        picked = heuristics.gemm_tiles(m, n, k, bits, 132)
        assert heuristics.resident_programs(picked, bits) >= 1
        assert (picked.split - 1) * picked.k < k
        assert picked.m < 2 * max(m, 8)


def test_routes_of_experts_on_hopper():
    def route(rows, experts=32, has_offsets=True, **settings):
        backend = choose_grouped(layer(rows * experts, **settings), experts, has_offsets, HOPPER)
        return backend and backend.name

    assert [route(rows) for rows in (1, 512)] == ["triton", "triton"]
    assert [route(rows, activation=E4M3) for rows in (1, 32, 64)] == ["triton", "triton", "triton_fp8"]
    assert [route(rows, activation=E4M3, block_size=64) for rows in (1, 512)] == ["portable", "triton_fp8"]
    assert [route(512, 2000, has_offsets, activation=E4M3) for has_offsets in (False, True)] == ["triton", None]


def test_a_forced_backend_serves_or_raises():
    assert choose_route(layer(m=8192, backend="triton"), HOPPER).backend == "triton"
    with pytest.raises(RuntimeError) as error:
        choose_route(layer(backend="scaled_mm"), HOPPER)
    assert_expected_inline(
        str(error.value),
        """backend "scaled_mm" cannot serve mxfp4 x bfloat16 on NVIDIA H100 (sm_90): the fp8 matmul needs MX activations. Use backend="auto", or one that can: "torch", "triton", "dequantize", "portable".""",
    )


def test_the_fp8_kernel_says_what_it_takes():
    with pytest.raises(RuntimeError) as error:
        choose_route(layer(n=4095, activation=E4M3, backend="triton_fp8"), HOPPER)
    assert_expected_inline(
        str(error.value),
        """backend "triton_fp8" cannot serve mxfp4 x mxfp8_e4m3 on NVIDIA H100 (sm_90): our fp8 kernel takes a multiple of 8 output features. Use backend="auto", or one that can: "torch", "triton", "dequantize", "scaled_mm", "portable", "dot_scaled".""",
    )


def test_a_cpu_never_takes_a_gpu_route(monkeypatch):
    assert explain_route(torch.ones(2, 3, 64), to_mx(torch.ones(8, 64))).backend in ("cpu", "torch")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    cpu = hardware_of.__wrapped__(torch.device("cpu"))
    assert choose_route(layer(), cpu).backend == ("cpu" if cpu.instruction_set else "torch")
    with pytest.raises(RuntimeError, match="no kernels for cpu"):
        choose_route(layer(backend="triton"), cpu)


class OnlyOneRow(Backend):
    name, uses_triton = "one_row", False

    def why_not(self, matmul, hardware):
        return None if matmul.m == 1 else "it takes one row"

    def cost(self, matmul, hardware):
        return 0

    def reason(self, matmul, hardware):
        return "it is free"

    def prepare(self, matmul, hardware):
        return lambda x, weight, bias: x.new_full((1, matmul.n), 7.0)


def test_a_backend_takes_only_a_row_of_the_table(monkeypatch, request):
    monkeypatch.setitem(BACKENDS, "one_row", OnlyOneRow())
    linear.forget_routes()
    request.addfinalizer(linear.forget_routes)
    x = torch.ones(2, 32)
    auto, forced = (quantized(torch.ones(3, 32), backend=name) for name in ("auto", "one_row"))
    assert str(explain_route(x[:1], auto.weight)) == "one_row: it is free"
    assert [auto(x[:1]).tolist(), forced(x[:1]).tolist(), auto(x)[:1].tolist()] == [[[7] * 3], [[7] * 3], [[32] * 3]]
    with pytest.raises(RuntimeError, match=r'backend "one_row" cannot serve .*: it takes one row'):
        forced(x)
