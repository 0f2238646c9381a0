import random

import pytest
import torch
from expecttest import assert_expected_inline

from mx_tensor import Format, explain_route, to_mx
from mx_tensor.backends.hardware import Hardware, hardware_of
from mx_tensor.backends.routing import Product, choose_route
from mx_tensor.kernels import tiles

HOPPER = Hardware(name="NVIDIA H100")
LAYER = Product(1, 4096, 4096, torch.bfloat16, Format.mxfp4)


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
        "\n".join(str(choose_route(LAYER._replace(**c), HOPPER)) for c in changes),
        """\
triton: with this many rows, it is cheapest to decode the weight in registers
triton: with this many rows, it is cheapest to decode the weight in registers
triton_fp8: with this many rows, it is cheapest to fold the weight in registers, for the fp8 tensor cores
dequantize: with this many rows, decoding the weight once is cheapest, and the fp8 product needs MX activations
scaled_mm: with this many rows, fp8 tensor cores repay folding the scales into e4m3
dequantize: with this many rows, decoding the weight once is cheapest, and mxint8 does not fit the fp8 product's e4m3
dequantize: the fused kernel takes blocks of 32, not 64
dequantize: the tensor-core kernels take bfloat16 or float16 inputs, not float32
torch: the kernels do not compute in float64""",
    )


def test_slower_memory_favours_the_kernel_that_writes_no_folded_weight():
    product = Product(1300, 14336, 4096, torch.bfloat16, Format.mxfp4, Format.mxfp8_e4m3)
    cards = Hardware(name="H200", bandwidth=4.8e12), Hardware(name="H100", bandwidth=3.35e12)
    assert [choose_route(product, card).backend for card in cards] == ["scaled_mm", "triton_fp8"]


@pytest.mark.gpu
def test_the_bandwidth_of_a_hopper_gpu_is_read_in_the_right_units():
    assert 1.5e12 < hardware_of(torch.device("cuda", 0)).bandwidth < 6e12


def test_tiles_fit_a_processor_and_every_part_has_work():
    generator = random.Random(0)
    for _ in range(500):
        bits, (m, n, k) = generator.choice([4, 6, 8]), (int(2 ** generator.uniform(0, 17)) for _ in range(3))
        picked = tiles.many_rows_tiles(m, n, k, bits, 132)
        assert tiles.resident_programs(picked, bits) >= 1
        assert (picked.split - 1) * picked.k < k
        assert picked.m < 2 * max(m, 8)


def test_a_forced_backend_serves_or_raises():
    assert choose_route(LAYER._replace(m=8192), HOPPER, "triton").backend == "triton"
    with pytest.raises(RuntimeError) as error:
        choose_route(LAYER, HOPPER, "scaled_mm")
    assert_expected_inline(
        str(error.value),
        """backend "scaled_mm" cannot serve this product: the fp8 product needs MX activations. Use backend="auto".""",
    )


def test_the_fp8_kernel_says_what_it_takes():
    with pytest.raises(RuntimeError) as error:
        choose_route(LAYER._replace(n=4095, activation=Format.mxfp8_e4m3), HOPPER, "triton_fp8")
    assert_expected_inline(
        str(error.value),
        """backend "triton_fp8" cannot serve this product: our fp8 kernel takes mxfp4 weights in blocks of 32, with a multiple of 8 output features. Use backend="auto".""",
    )


def test_a_cpu_takes_the_plain_route(monkeypatch):
    assert explain_route(torch.ones(2, 3, 64), to_mx(torch.ones(8, 64))).backend == "torch"
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    cpu = hardware_of.__wrapped__(torch.device("cpu"))
    assert_expected_inline(
        str(choose_route(LAYER, cpu)), """torch: the kernels need a Hopper GPU, and the device is cpu"""
    )
    with pytest.raises(RuntimeError, match="need a Hopper GPU"):
        choose_route(LAYER, cpu, "triton")
