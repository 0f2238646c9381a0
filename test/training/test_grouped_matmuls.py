"""One projection of a stack of experts, on each route, against the oracle."""

import itertools

import oracle
import pytest
import torch

from mx_tensor import MXQATConfig, MXTrainingConfig, kernels
from mx_tensor.backends import groups, row_col, row_col_groups
from mx_tensor.backends.common import hardware
from mx_tensor.kernels.common.errors import CompileError
from mx_tensor.training.grouped_matmuls import QAT, Train
from mx_tensor.training.recipe import MATMULS

DEFAULT, BF16 = MXTrainingConfig(), torch.bfloat16
NARROW = MXTrainingConfig(activation="mxfp6", weight="mxfp4", gradient="mxfp6_e3m2", block_size=16)
both_layouts = pytest.mark.parametrize("is_transposed", [False, True], ids=["NK", "KN"])


@pytest.fixture
def folding_device(kernel_device, monkeypatch):
    """Without a GPU, it takes Hopper's route on a CPU, under the interpreter."""
    if kernel_device == "cpu":
        monkeypatch.setattr(row_col, "serves", lambda *_: True)
    elif not row_col_groups.serves(torch.device("cuda", 0), BF16, *["mxfp8_e4m3"] * 3):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr("mx_tensor.training.grouped_routes.Rounded", None)
    return kernel_device


def operands(sizes, n, k, dtype=BF16, spare=0):
    """The input, matrices of [n, k] and the gradient. Experts differ in size, so that a block of two would show."""
    levels = torch.tensor([8.0 ** -(e % 3) for e in range(len(sizes) + 1)])
    of_rows = levels.repeat_interleave(torch.tensor([*sizes, spare]))[:, None]
    x, grad = (torch.randn(len(of_rows), width) * of_rows for width in (k, n))
    return x.to(dtype), (torch.randn(len(sizes), n, k) / levels[:-1, None, None] / 64).to(dtype), grad.to(dtype)


def three_matmuls(config, sizes, x, matrices, grad, is_transposed, device, run=None):
    ends = torch.tensor(sizes).cumsum(0).to(device, torch.int32)
    stack = matrices.mT.contiguous() if is_transposed else matrices
    x, stack = (t.to(device, copy=True).requires_grad_() for t in (x, stack))
    function = QAT if isinstance(config, MXQATConfig) else Train
    out = (run or function.apply)(x, stack, ends, is_transposed, config._recipe, True)
    x_grad, stack_grad = torch.autograd.grad(out, (x, stack), grad.to(device))
    assert stack_grad.is_contiguous()
    return out.detach().cpu(), x_grad.cpu(), (stack_grad.mT if is_transposed else stack_grad).cpu()


def expected(config, sizes, x, matrices, grad):
    recipe = config._recipe

    def matmul(name, *pairs):
        left, right = (
            t.double()
            if name in recipe.high_precision or not t.numel()
            else oracle.round_trip(t.double(), cast.format, cast.rounding, recipe.block_size)
            for t, cast in pairs
        )
        return left @ right.T

    out, x_grad, stack_grad = (torch.zeros(t.shape, dtype=torch.float64) for t in (grad, x, matrices))
    for e, bounds in enumerate(itertools.pairwise([0, *itertools.accumulate(sizes)])):
        rows, w = slice(*bounds), matrices[e]
        out[rows] = matmul("output", (x[rows], recipe.activation), (w, recipe.weight))
        x_grad[rows] = matmul("input_gradient", (grad[rows], recipe.gradient), (w.T, recipe.weight))
        stack_grad[e] = matmul("weight_gradient", (grad[rows].T, recipe.gradient), (x[rows].T, recipe.activation))
    return out, x_grad, stack_grad


def check(sizes, got, want):
    """Each expert by itself. What has no tokens, or no expert, is exactly zero."""
    cuts = list(itertools.accumulate(sizes))
    for ours, theirs in zip(got, want, strict=True):
        pieces = (t if t.ndim == 3 else t.tensor_split(cuts) for t in (ours, theirs))
        for a, b in zip(*pieces, strict=True):
            oracle.assert_matmul(a, b) if b.any() else torch.testing.assert_close(a.double(), b, rtol=0, atol=0)


@both_layouts
@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        (DEFAULT, BF16),
        (MXTrainingConfig(activation="mxint8", weight="mxfp4", gradient="mxfp8_e5m2", block_size=64), torch.float32),
        *((MXTrainingConfig(high_precision=[name]), BF16) for name in MATMULS),
    ],
)
def test_each_product_casts_along_its_own_axis(config, dtype, is_transposed, device):
    sizes = 37, 0, 1, 64, 70
    tensors = operands(sizes, 45, 70, dtype, spare=3)
    check(sizes, three_matmuls(config, sizes, *tensors, is_transposed, device), expected(config, sizes, *tensors))


@pytest.mark.parametrize(
    ("config", "is_transposed", "sizes", "widths"),
    [
        (DEFAULT, False, (130, 0, 5), (16, 80)),
        (NARROW, True, (20, 5), (32, 16)),
        (MXTrainingConfig(high_precision=["output", "input_gradient"]), False, (33,), (16, 16)),
        (MXTrainingConfig(high_precision="weight_gradient"), False, (3,), (16, 16)),
    ],
)
def test_folded_products(config, is_transposed, sizes, widths, folding_device):
    tensors = operands(sizes, *widths, spare=2)
    got = three_matmuls(config, sizes, *tensors, is_transposed, folding_device)
    check(sizes, got, expected(config, sizes, *tensors))


def with_lines_that_cannot_fold(sizes, x, matrices, grad, step):
    """In the last expert. Each large value meets zeros, so an output is wrong unless the small blocks count."""
    first, w = sum(sizes[:-1]), matrices[-1]
    x[first:, :64] = grad[first:, :64] = w[:64] = w[:, :64] = x[first : first + 64] = grad[first : first + 64] = 0
    x[first, 64::step] = x[first + 64 :: step, 0] = grad[first + 32, 64::step] = grad[first + 64 :: step, 0] = 2.0**20
    w[64::step, 32] = w[32, 64::step] = 2.0**20
    return x, matrices, grad


def check_small_blocks(sizes, got, want):
    check(sizes, got, want)
    first = sum(sizes[:-1]) + 64
    for ours, theirs in zip(got, want, strict=True):
        oracle.assert_matmul(*(t[-1, 64:, 64:] if t.ndim == 3 else t[first:, 64:] for t in (ours, theirs)))


def test_lines_that_cannot_fold_are_repaired(folding_device):
    sizes = 3, 80
    tensors = with_lines_that_cannot_fold(sizes, *operands(sizes, 80, 96), 5)
    got = three_matmuls(DEFAULT, sizes, *tensors, False, folding_device)
    check_small_blocks(sizes, got, expected(DEFAULT, sizes, *tensors))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "dtypes", "is_transposed", "surveys"),
    [
        *((DEFAULT, (BF16, BF16), *flags) for flags in ((False, True), (False, False), (True, True))),
        (MXTrainingConfig(block_size=128), (BF16, torch.float32), False, True),
    ],
)
def test_large_stacks_in_memory_full_of_nan(config, dtypes, is_transposed, surveys, folding_device, monkeypatch):
    if not surveys:
        monkeypatch.setattr(row_col_groups, "_LONGEST_SURVEYED_ROW", 0)
    sizes = 129, 0, 0, 1, 256, 1500, 33, 700
    x, matrices, grad = operands(sizes, 448, 2064, spare=150)
    if config == DEFAULT:
        with_lines_that_cannot_fold(sizes, x, matrices, grad, 3)
    draws = []
    for _ in range(2):
        poison = [torch.full((2**size,), 255, dtype=torch.uint8, device="cuda") for size in (27, *[19] * 16)]
        del poison
        draws.append(three_matmuls(config, sizes, x, matrices.to(dtypes[1]), grad, is_transposed, "cuda"))
    assert all(map(torch.equal, *draws))
    check_small_blocks(sizes, [t.to(BF16) for t in draws[0]], expected(config, sizes, x, matrices, grad))


@pytest.mark.gpu
def test_float16_and_many_experts(folding_device):
    sizes = torch.randint(40, (130,)).tolist()
    x, matrices, grad = (
        t.half() for t in (torch.randn(sum(sizes), 80), torch.randn(130, 16, 80), torch.randn(sum(sizes), 16))
    )
    got = three_matmuls(DEFAULT, sizes, x, matrices, grad, True, "cuda")
    check(sizes, got, expected(DEFAULT, sizes, x, matrices, grad))


def check_isolation(device):
    sizes = 20, 20
    x, matrices, grad = operands(sizes, 16, 16, spare=2)
    before = three_matmuls(DEFAULT, sizes, x, matrices, grad, False, device)
    x[20], grad[20], x[40], grad[41] = 2.0**30, float("nan"), float("nan"), float("inf")
    out, x_grad, stack_grad = three_matmuls(DEFAULT, sizes, x, matrices, grad, False, device)
    assert torch.equal(stack_grad[0], before[2][0]) and stack_grad[1].isnan().all()
    others = torch.arange(42) != 20
    assert torch.equal(out[others], before[0][others]) and torch.equal(x_grad[others], before[1][others])
    assert x_grad[20].isnan().all()


def test_a_token_bears_only_on_its_own_expert():
    check_isolation("cpu")


def test_a_token_bears_only_on_its_own_expert_when_folded(folding_device):
    check_isolation(folding_device)


@pytest.mark.parametrize("operand", ["activation", "weight", "gradient"])
def test_stochastic_operands_are_seeded_and_right_on_average(operand, device):
    config, sizes = MXTrainingConfig(**{operand: "mxfp4"}, stochastic=[operand]), (20, 28)
    # The other two operands are exact in MXFP8.
    shapes = {"activation": (48, 80), "weight": (2, 16, 80), "gradient": (48, 16)}
    tensors = [(torch.randn(s) if name == operand else torch.randint(-3, 4, s)).to(BF16) for name, s in shapes.items()]
    draws = []
    for seed in (0, *range(64)):
        torch.manual_seed(seed)
        draws.append(three_matmuls(config, sizes, *tensors, False, device))
    assert all(map(torch.equal, draws[0], draws[1]))
    exact = expected(MXTrainingConfig(high_precision=MATMULS), sizes, *tensors)
    for matmuls, want in zip(zip(*draws[1:], strict=True), exact, strict=True):
        # To nearest, fp4 is about 0.11 off.
        assert (torch.stack(matmuls).double().mean(0) - want).norm() < 0.03 * want.norm()


def test_folded_operands_round_at_random(folding_device):
    """Each value lies 0.3 of the way from one element to the next, and all the rows and all the experts are alike."""
    config = MXTrainingConfig(activation="mxfp4", weight="mxfp4", gradient="mxfp4", stochastic=True)
    x, matrices, grad = (torch.full(shape, 4.6, dtype=BF16) for shape in ((64, 32), (2, 16, 32), (64, 16)))
    got = three_matmuls(config, (32, 32), x, matrices, grad, False, folding_device)
    for t, terms in zip(got, (32, 16, 32), strict=True):
        assert t.double().mean().item() == pytest.approx(4.6**2 * terms, rel=0.03)
        assert not torch.equal(*t.chunk(2))


@pytest.mark.parametrize("refused", ["group_cast", "repair_groups"])
def test_when_triton_refuses_a_kernel(refused, folding_device, monkeypatch):
    class Refusing:
        def __getattr__(self, name):
            raise CompileError("Triton cannot compile it")

    monkeypatch.setattr(kernels, refused, Refusing())
    monkeypatch.setattr(hardware, "_COMPILE_ERRORS", {})
    sizes, place = (20, 0, 33), torch.zeros(1, device=folding_device).device
    x, matrices, grad = operands(sizes, 16, 16, spare=2)
    ends = torch.tensor(sizes).cumsum(0).to(place, torch.int32)
    # Folded before the failure, as a saved input may be.
    saved = (
        None
        if refused == "group_cast"
        else row_col_groups.fold_groups(x.to(place), ends, None, "mxfp8_e4m3", "rceil", 32, False, True)
    )
    try:
        with pytest.warns(UserWarning, match="portable kernels"):
            got = three_matmuls(DEFAULT, sizes, x, matrices, grad, True, place)
        check(sizes, got, expected(DEFAULT, sizes, x, matrices, grad))
        if saved is not None:
            squares = row_col_groups.folded_over_groups(saved, saved, BF16).cpu()
            check(sizes, [squares], expected(DEFAULT, sizes, x, torch.zeros(3, 16, 16), x)[2:])
    finally:
        hardware.hardware_of.cache_clear()


@both_layouts
@pytest.mark.parametrize("formats", [("mxfp4", None), ("mxfp4", "mxfp8_e4m3"), ("nvfp4", "nvfp4")], ids=str)
def test_qat_passes_gradients_straight_through(formats, is_transposed, device):
    config, sizes = MXQATConfig(weight=formats[0], activation=formats[1]), (37, 0, 20)
    x, matrices, grad = operands(sizes, 48, 96, spare=3)
    if formats[0] == "nvfp4":
        rounded_x = oracle.nvfp4_round_trip(x, oracle.nvfp4_tensor_scale(x, 1))
        rounded = torch.stack([oracle.nvfp4_round_trip(w) for w in matrices])
    else:
        rounded_x = x if formats[1] is None else oracle.round_trip(x, formats[1], "rceil")
        rounded = oracle.round_trip(matrices, "mxfp4", "rne")
    want = expected(MXTrainingConfig(high_precision=MATMULS), sizes, rounded_x, rounded, grad)
    got = three_matmuls(config, sizes, x, matrices, grad, is_transposed, device)
    check(sizes, got[1:], want[1:])
    # Some routes do not round nvfp4's values to bfloat16.
    assert (got[0] - want[0]).norm() < 6e-3 * want[0].norm()


@both_layouts
@pytest.mark.parametrize("activation", [None, "mxfp4"])
def test_qat_turns_the_gradients_of_a_rotation_back(activation, is_transposed, device):
    config, sizes = MXQATConfig(weight="mxfp4", activation=activation, hadamard=32), (37, 0, 20)
    x, matrices, grad = operands(sizes, 48, 96, torch.float32, spare=3)
    rounded_x = x if activation is None else oracle.rotated_round_trip(x, activation, config._recipe.activation[1], 32)
    rounded = oracle.rotated_round_trip(matrices, "mxfp4", "rne", 32)
    want = expected(MXTrainingConfig(high_precision=MATMULS), sizes, rounded_x, rounded, grad)
    check(sizes, three_matmuls(config, sizes, x, matrices, grad, is_transposed, device), want)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_the_kernels_for_plain_values(dtype, kernel_device, monkeypatch):
    monkeypatch.setattr(groups, "takes_kernel", lambda *_: True)
    config, sizes = MXTrainingConfig(high_precision=MATMULS[:2] if dtype == BF16 else MATMULS), (131, 0, 1, 40)
    tensors = operands(sizes, 45, 70, dtype, spare=3)
    check(sizes, three_matmuls(config, sizes, *tensors, False, kernel_device), expected(config, sizes, *tensors))


def test_folded_and_compiled(folding_device):
    def project(*arguments):
        return Train.apply(*arguments)

    backend = "inductor" if folding_device == "cuda" else "aot_eager"
    run = torch.compile(project, fullgraph=True, backend=backend)
    for sizes in ((9, 30), (1, 20), (70, 3))[: 3 if folding_device == "cuda" else 1]:
        tensors = operands(sizes, 16, 16)
        check(
            sizes,
            three_matmuls(DEFAULT, sizes, *tensors, False, folding_device, run),
            expected(DEFAULT, sizes, *tensors),
        )
