import random

import oracle
import pytest
import torch
from expecttest import assert_expected_inline
from oracle import FORMATS

from mx_tensor import MXTensor, has_nan, raise_if_nan, to_mx
from mx_tensor.backends.common import nan

# The NaN codes of each one-byte type, from its specification.
NAN_CODES = {
    torch.float8_e4m3fn: {0x7F, 0xFF},
    torch.float8_e5m2: {0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF},
    torch.float8_e8m0fnu: {0xFF},
    torch.float8_e4m3fnuz: {0x80},
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu), "kernel"])
def path(request):
    """A device, and a check that takes integers and the dtype to read them as."""
    use_kernel = request.param == "kernel"
    device = request.getfixturevalue("kernel_device") if use_kernel else request.param
    return device, lambda bits, dtype: nan.has_nan(bits, dtype, use_kernel).item()


@pytest.mark.parametrize("dtype", NAN_CODES, ids=str)
def test_every_code_in_every_lane(dtype, path):
    device, check = path
    others = torch.tensor([code for code in range(256) if code not in NAN_CODES[dtype]], dtype=torch.uint8)
    for lane in range(8):
        # Every other code, beside every other code, so that a carry between lanes would show.
        words = others[:, None, None].repeat(1, len(others) if lane == 3 else 1, 8)
        words[:, :, lane + 1 :] = others[: words.shape[1], None]
        words[:, :, lane] = others[:, None]
        assert not check(words.to(device), dtype)
        for code in NAN_CODES[dtype]:
            for neighbours in (others[0], others[126]):
                word = neighbours.repeat(8)
                word[lane] = code
                assert check(word.to(device), dtype), (lane, code)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_patterns_in_every_lane(dtype, path):
    device, check = path
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    is_nan = patterns.view(dtype).isnan()
    assert not check(patterns[~is_nan].repeat_interleave(4).to(device), dtype)
    nans = patterns[is_nan]
    for pattern in nans[[0, 1, len(nans) // 2 - 1, len(nans) // 2, -1]]:
        for lane in range(4):
            word = torch.full((4,), torch.inf, dtype=dtype).view(torch.int16)
            word[lane] = pattern
            assert check(word.to(device), dtype)


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_any_offset_length_and_strides(dtype, path, monkeypatch):
    """All outside the view is NaN, and then one place inside it."""
    device, check = path
    monkeypatch.setattr(nan, "_CPU_TILE_BYTES", 24)
    generator, integer = random.Random(0), nan.INTEGERS[dtype.itemsize]
    infinity = torch.tensor(-torch.inf).to(dtype).view(integer).item()
    for _ in range(25):
        shape = [generator.choice([1, 3, 8, 21, 40]) for _ in range(generator.randint(0, 3))]
        view = torch.full(shape, -1, dtype=integer, device=device)
        if shape:
            view = view[tuple(slice(generator.randrange(n), None, generator.choice([1, 1, 1, 2])) for n in shape)]
        view = view.permute(generator.sample(range(len(shape)), len(shape))).fill_(infinity)
        assert not check(view[None].expand(2, *view.shape), dtype)
        for pick in (min, max, generator.choice):
            place = tuple(pick(range(n)) for n in view.shape)
            view[place] = -1
            assert check(view, dtype), (view.shape, view.stride(), place)
            view[place] = infinity


@pytest.mark.parametrize("fmt", FORMATS)
def test_an_mx_tensor_and_its_views_agree_with_their_values(fmt, device):
    views = [
        lambda t: t,
        lambda t: t.t()[32:64],
        lambda t: t[1:3],
        lambda t: t[:, 5:34],
        lambda t: t[::2, 33::3].t(),
        lambda t: t.view(-1),
        lambda t: t.view(-1)[100:],
        lambda t: t[3, 69],
        lambda t: t[:0],
        lambda t: t[None].expand(2, -1, -1)[1, :, 31:33],
    ]
    answers = []
    for part, place in [(1, None), (1, (2, 1)), (1, (3, 2)), (0, (1, 33)), (0, (0, 70))]:
        parts = oracle.quantize(torch.randn(4, 70), fmt)
        if place is not None and place[1] < parts[part].shape[1]:
            parts[part][place] = 255
        t = MXTensor.from_parts(*(p.to(device) for p in parts), fmt, shape=(4, 70))
        dense = oracle.dequantize(*parts, fmt, length=70).contiguous()
        answers += [(has_nan(view(t)).item(), view(dense).isnan().any().item()) for view in views]
    assert set(answers) == {(False, False), (True, True)}


def test_the_result_is_a_bool_scalar_for_any_tensor(device):
    tensors = [torch.ones(0), torch.tensor([-1]), torch.tensor([1, torch.nan * 1j]).conj(), torch.tensor(torch.nan)]
    results = [has_nan(t.to(device)) for t in [*tensors, torch.nn.Parameter(torch.ones(3))]]
    assert [found.item() for found in results] == [False, False, True, True, False]
    assert {(found.shape, found.dtype, found.device.type) for found in results} == {((), torch.bool, device)}
    assert has_nan(to_mx(torch.ones(4, 64)).to("meta")).is_meta


def test_it_compiles_into_one_graph(device):
    check = torch.compile(lambda x: (has_nan(to_mx(x)), has_nan(x)), fullgraph=True, backend="aot_eager")
    x = torch.ones(4, 70, device=device)
    assert [found.item() for found in check(x)] == [False, False]
    x[3, 69] = torch.inf
    assert [found.item() for found in check(x)] == [True, False]


def test_no_temporary_grows_with_the_input():
    t = to_mx(torch.zeros(1, 8192)).expand(8192, -1).contiguous()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        for view in (t, t.qdata[:, 1:-1].t(), t[:128, 5::2]):
            has_nan(view)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= 2**19 * torch.get_num_threads()


@pytest.mark.gpu
def test_no_host_sync_and_more_than_2_to_the_31_elements():
    t = torch.zeros(2**32 + 11, dtype=torch.uint8, device="cuda")
    views = [view.view(torch.float8_e4m3fn) for view in (t[3:-3], t[1::2], t[:-4])]
    t[-4] = 0x7F
    [has_nan(view) for view in views]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [has_nan(view) for view in views]
    for code, want in ((0x7F, [True, True, False]), (0x7E, [False] * 3)):
        t[-4] = code
        graph.replay()
        assert [found.item() for found in results] == want


def test_the_raising_form_names_the_tensor():
    x = torch.ones(2, 64)
    raise_if_nan(to_mx(x), "fine")
    x[1, 3] = torch.nan
    messages = []
    for call in (
        lambda: raise_if_nan(to_mx(x, "mxfp4"), "layers.0.weight"),
        lambda: raise_if_nan(x.half(), "grad"),
        lambda: has_nan(torch.nn.ReLU()),
    ):
        with pytest.raises((ValueError, TypeError)) as error:
            call()
        messages.append(str(error.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
layers.0.weight (mxfp4, shape (2, 64), on cpu) holds NaN; find the step that gave NaN, or Inf before its cast, or restore it from a checkpoint
grad (float16, shape (2, 64), on cpu) holds NaN; find the step that gave NaN, or restore it from a checkpoint
has_nan takes a tensor, not ReLU; for a model, call it on each parameter""",
    )
