import copy
from functools import partial

import pytest
import torch
from distributed.world import assert_equal, assert_near, assert_same_bytes, bytes_gathered, whole
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from mx_tensor import (
    MXInferenceConfig,
    MXQATConfig,
    MXTensor,
    MXTrainingConfig,
    configure_fsdp_,
    dequantize_,
    quantize_,
    to_mx,
)
from mx_tensor.training.experts import ExpertsForward
from mx_tensor.training.switching import start_training

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def step(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    y.float().square().mean().backward()
    return y.detach(), x.grad


def check_step(world, model, alone, width, dtype=torch.float32):
    """`alone` takes each rank's batch in turn. Its own rank's results are the same bits."""
    model.zero_grad()
    results, totals = step(model, world.batch(world.rank, width, dtype)), {}
    for rank in range(world.size):
        alone.zero_grad()
        expected = step(alone, world.batch(rank, width, dtype))
        if rank == world.rank:
            for pair in zip(results, expected, strict=True):
                assert_equal(*pair)
        for index, p in enumerate(alone.parameters()):
            if p.requires_grad:
                totals[index] = totals.get(index, 0) + p.grad.float() / world.size
    for index, p in enumerate(model.parameters()):
        if p.requires_grad:
            assert_near(p.grad.to(world.device), totals[index])
    return totals


def spread_out(model):
    """Makes some values so small in their blocks that the casts along the two axes differ."""
    with torch.no_grad():
        for layer in model:
            layer.weight[::3] *= 2**-13
            layer.weight[:, ::5] *= 2**-12
    return model


def training(world, mx_all_gather):
    """Shards of 64 or 96 rows keep blocks whole, those of 70 do not, and 2 rows leave a third rank none."""
    alone = spread_out(world.model(MXTrainingConfig(), 40, 192, 70, 2))
    model = world.sharded(alone)
    in_mx = configure_fsdp_(model, mx_all_gather=mx_all_gather, check_nan=mx_all_gather)
    assert in_mx == ["0.weight", "1.weight", "2.weight"] * mx_all_gather
    optimizers = [torch.optim.AdamW(m.parameters(), lr=1e-2) for m in (model, alone)]
    for _ in range(2):
        totals = check_step(world, model, alone, 40)
        for p, total in zip(alone.parameters(), totals.values(), strict=True):
            p.grad = total
        assert_near(*(nn.utils.clip_grad_norm_(m.parameters(), 1e-3) for m in (model, alone)))
        for optimizer in optimizers:
            optimizer.step()
        state = {name: whole(t) for name, t in model.state_dict().items()}
        for name, expected in alone.state_dict().items():
            assert type(state[name]) is torch.Tensor
            assert_near(state[name], expected, 1e-4)
        alone.load_state_dict(state)


def mixed_precision(world, recompute=False, **options):
    alone = spread_out(world.model(MXTrainingConfig(), 2 * world.width, world.width, 96))
    source = nn.Sequential(*map(checkpoint_wrapper, alone)) if recompute else alone
    model = world.sharded(source, mp_policy=BF16, **options)
    assert len(configure_fsdp_(model, mx_all_gather=True, check_nan=True)) == 2
    for _ in range(2):
        check_step(world, model, alone.bfloat16(), 2 * world.width, torch.bfloat16)


class Mixture(nn.Module):
    """Three experts, which do not divide among two ranks. It has no use for transformers, which is slow to import."""

    def __init__(self, world, recipe):
        super().__init__()
        self.experts = experts = nn.Module()
        vars(experts).update(has_gate=False, has_bias=True, is_transposed=True, act_fn=torch.tanh)
        for name, shape in (("up_proj", (3, 32, 48)), ("down_proj", (3, 48, 32))):
            setattr(experts, name, nn.Parameter(torch.randn(shape, device=world.device) / 6))
            setattr(experts, f"{name}_bias", nn.Parameter(torch.randn(3, shape[2], device=world.device)))
            start_training(experts, name, experts, ExpertsForward, recipe, ())

    def forward(self, x):
        shares, chosen = x[:, :3].topk(2)
        return self.experts(x, chosen, shares)


def experts(world, config):
    alone = nn.Sequential(Mixture(world, config._recipe))
    model = world.sharded(alone, mp_policy=BF16)
    check_step(world, model, alone.bfloat16(), 32, torch.bfloat16)
    with pytest.raises(RuntimeError) as error:
        model[0].forward(world.batch(0, 32))
    assert_expected_inline(str(error.value), """the experts' up_proj is a DTensor, and in MX training they take only whole stacks; after fully_shard call the module that was sharded, and with expert or tensor parallelism leave them out with filter_fn""")  # fmt: skip


def meta_init(world):
    alone = world.model(MXTrainingConfig(), 40, 70, 33)
    with torch.device("meta"):
        model = world.sharded(world._replace(device="meta").model(MXTrainingConfig(), 40, 70, 33))
    assert len(configure_fsdp_(model, mx_all_gather=True)) == 2
    model.to_empty(device=world.device)
    model.load_state_dict(world.sharded(alone).state_dict())
    check_step(world, model, alone, 40)


def quantized_after_sharding(world):
    alone = world.model(None, 40, 70, 33)
    model = world.sharded(alone)
    for each in (model, alone):
        quantize_(each, MXTrainingConfig())
    assert len(configure_fsdp_(model, mx_all_gather=True)) == 2
    check_step(world, model, alone, 40)


def bytes_sent(world):
    def sent(config, **options):
        model = world.sharded(world.model(config, 128, 192), mp_policy=BF16, reshard_after_forward=True)
        configure_fsdp_(model, **options)
        with bytes_gathered() as sizes:
            step(model, world.batch(0, 128))
        return sum(sizes)

    ours = [sent(MXTrainingConfig(), mx_all_gather=True), sent(MXInferenceConfig(weight="mxfp4"))]
    if world.size == 1:
        assert ours == [0, 0]
    else:
        in_bf16 = 2 * (128 + 1) * 192 * 2 // world.size
        assert sent(MXTrainingConfig()) == in_bf16
        assert [size / in_bf16 for size in ours] == pytest.approx([9.5 / 16, 4.25 / 16], abs=0.015)


def high_precision_where_mx_would_differ(world):
    def in_mx(model, **options):
        return configure_fsdp_(world.sharded(model, **options), mx_all_gather=True)

    for field in ({"weight": "mxfp4"}, {"rounding": "floor"}, {"stochastic": True}, {"high_precision": ["output"]}):
        assert in_mx(world.model(MXTrainingConfig(**field), 48, 192)) == []
    model = world.model(MXTrainingConfig(high_precision=["weight_gradient"]), 48, 192)
    assert in_mx(model) == ["0.weight"]
    assert in_mx(model, mp_policy=MixedPrecisionPolicy(torch.float16)) == []
    assert in_mx(model, shard_placement_fn=lambda p: Shard(p.ndim - 1)) == []
    assert in_mx(world.model(MXTrainingConfig(), 48, 1), mp_policy=BF16) == []
    model.append(nn.Embedding(192, 48))
    model[1].weight = model[0].weight
    assert configure_fsdp_(fully_shard(model, mesh=world.mesh), mx_all_gather=True) == []


def misuse(world):
    with pytest.raises(ValueError) as error:
        configure_fsdp_(world.sharded(world.model(None, 32, 32)), mx_all_gather=True)
    assert_expected_inline(str(error.value), """mx_all_gather needs layers that train in MX; call quantize_(model, MXTrainingConfig()) before fully_shard. Packed weights are gathered packed without it""")  # fmt: skip
    model, x = world.sharded(world.model(MXTrainingConfig(), 32, 96)), world.batch(0, 32)
    with pytest.raises(RuntimeError, match="call the module that was sharded"):
        model[0].forward(x)
    model(x)
    with pytest.raises(RuntimeError, match="before the first forward"):
        configure_fsdp_(model, mx_all_gather=True)
    model = fully_shard(world.model(MXTrainingConfig(), 32, 96), mesh=world.mesh)
    configure_fsdp_(model, mx_all_gather=True)
    dequantize_(model)
    with pytest.raises(RuntimeError, match="config has changed since configure_fsdp_"):
        model(x)


def packed(world, **fields):
    alone = world.model(MXInferenceConfig(**fields), 70, 33, 1, 2)
    model = world.sharded(alone, reshard_after_forward=True)
    for layer, reference in zip(model, alone, strict=True):
        rows = -(-len(reference.weight) // world.size)
        assert_same_bytes(layer.weight.to_local(), reference.weight[world.rank * rows :][:rows])
        assert_same_bytes(whole(layer.weight), reference.weight)
        layer.register_forward_pre_hook(lambda m, _, w=reference.weight: assert_same_bytes(m.weight, w))
    for _ in range(2):
        check_step(world, model, alone, 70)
    with torch.inference_mode():
        assert_equal(model(world.batch(0, 70)), alone(world.batch(0, 70)))


class PassesFunctions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class PassesOps(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def packed_under_modes(world):
    alone = world.model(MXInferenceConfig(weight="mxfp4", activation="mxfp4"), 70, 33)
    weight, rows = alone[0].weight, -(-33 // world.size)
    for mode in (PassesFunctions(), PassesOps(), torch.device(world.device)):
        with mode:
            model = world.sharded(alone)
            distributed = distribute_tensor(weight, world.mesh, [Shard(0)])
            for shard in (model[0].weight, distributed):
                assert_same_bytes(shard.to_local(), weight[world.rank * rows :][:rows])
                assert_same_bytes(whole(shard), weight)
            assert type(weight.new_zeros(33, 70)) is type(torch.empty_like(weight)) is torch.Tensor
            check_step(world, model, alone, 70)
    with pytest.raises(ValueError, match="call dequantize_ before sharding"):
        dequantize_(model)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.adapter = nn.Sequential(nn.Linear(base.in_features, 4), nn.Linear(4, base.out_features))

    def forward(self, x):
        return self.base(x) + self.adapter(x)


def packed_with_adapters(world, fmt="mxfp4", **options):
    layers = world.model(MXInferenceConfig(weight=fmt), 2 * world.width, world.width, 50).requires_grad_(False)
    alone = nn.Sequential(*map(Adapted, layers)).to(world.device)
    model = world.sharded(nn.Sequential(*map(checkpoint_wrapper, alone)), mp_policy=BF16, **options)
    configure_fsdp_(model, check_nan=True)
    gathered = []
    model[1].base.register_forward_pre_hook(lambda m, _: gathered.append(m.weight))
    for _ in range(2):
        check_step(world, model, alone.bfloat16(), 2 * world.width, torch.bfloat16)
    assert isinstance(gathered[0], MXTensor) and gathered[0]._data.untyped_storage().size() == 0


def packed_along_the_sharded_axis(world, fmt="mxfp6"):
    class Transposed(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.weight = nn.Parameter(to_mx(world.batch(9, 5, tokens=width), fmt, axis=0), requires_grad=False)

        def forward(self, x):
            return x @ self.weight

    width = 32 * world.size - 1
    alone = Transposed(width)
    check_step(world, fully_shard(copy.deepcopy(alone), mesh=world.mesh), alone, width)
    if world.size > 1:
        with pytest.raises(ValueError, match="would cut its blocks of"):
            fully_shard(Transposed(40), mesh=world.mesh)


def one_tensor_scale_over_all_shards(world):
    weight = to_mx(world.batch(9, 32 * world.size, tokens=32 * world.size), "nvfp4")
    for t in (weight, weight.t().contiguous()):
        for axis in (0, 1):
            assert_same_bytes(whole(distribute_tensor(t, world.mesh, [Shard(axis)])), t)

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_proj, self.up_proj = (nn.Linear(48, 32 * world.size, device=world.device) for _ in range(2))

        def forward(self, x):
            return self.gate_proj(x) * self.up_proj(x)

    alone = Gated()
    alone.up_proj.weight.data[-1] *= 3
    quantize_(alone, MXQATConfig(weight="nvfp4"))
    model = copy.deepcopy(alone)
    # While one layer runs, the other is in shards.
    for module in (*model.children(), model):
        fully_shard(module, mesh=world.mesh)
    check_step(world, model, alone, 48)


def guard(world):
    last, x = world.size - 1, world.batch(0, 64)

    def error_of(config, spoil, mesh=None, **options):
        model = world.sharded(world.model(config, 64, 96, 96), mesh)
        configure_fsdp_(model, check_nan=True, **options)
        step(model, x)
        if world.rank == last:
            with torch.no_grad():
                spoil(model[1])
        with pytest.raises(ValueError) as error:
            step(model, x)
        return str(error.value).replace(f"rank {last} ", "rank LAST ")

    in_shard = error_of(MXTrainingConfig(), lambda m: m.weight.to_local()[1, 2].fill_(torch.nan))
    assert_expected_inline(in_shard, """rank LAST was about to send NaN in its shard of 1.weight; restore it from a checkpoint""")  # fmt: skip
    assert in_shard == error_of(MXTrainingConfig(), lambda m: m.weight.to_local()[1, 2].fill_(torch.inf), mx_all_gather=True)  # fmt: skip
    assert in_shard == error_of(MXInferenceConfig(), lambda m: m.weight.to_local()._data[1, 2].fill_(0x7F))
    # Each rank is a replica, so the others take no part in its all-gather.
    replicas = init_device_mesh(world.device, (world.size, 1), mesh_dim_names=("replicate", "shard"))
    fp4 = MXInferenceConfig(weight="mxfp4")
    assert in_shard == error_of(fp4, lambda m: m.weight.to_local()._scale[1, 2].fill_(255), replicas)
    in_gradient = error_of(MXTrainingConfig(), lambda m: m.register_forward_hook(lambda *call: call[-1] * torch.nan))
    assert_expected_inline(in_gradient, """rank LAST was about to send NaN in its gradient of 1.weight (NaN is in 1 more of that module's parameters); look at that rank's batch and loss""")  # fmt: skip


OFFLOAD = CPUOffloadPolicy(pin_memory=torch.cuda.is_available())
SCENARIOS = {
    "fsdp_training": partial(training, mx_all_gather=False),
    "fsdp_mx_all_gather": partial(training, mx_all_gather=True),
    "fsdp_bf16": mixed_precision,
    "fsdp_bf16_kept_after_forward": partial(mixed_precision, reshard_after_forward=False),
    "fsdp_bf16_recomputed": partial(mixed_precision, recompute=True),
    "fsdp_bf16_offloaded": partial(mixed_precision, offload_policy=OFFLOAD),
    "fsdp_experts": partial(experts, config=MXTrainingConfig()),
    "fsdp_experts_qat": partial(experts, config=MXQATConfig(weight="nvfp4")),
    "fsdp_meta_init": meta_init,
    "fsdp_quantized_after_sharding": quantized_after_sharding,
    "fsdp_bytes_sent": bytes_sent,
    "fsdp_high_precision_where_mx_would_differ": high_precision_where_mx_would_differ,
    "fsdp_misuse": misuse,
    "fsdp_packed_fp4": partial(packed, weight="mxfp4"),
    "fsdp_packed_fp6": partial(packed, weight="mxfp6", block_size=16),
    "fsdp_packed_fp8_with_activations": partial(packed, weight="mxfp8", activation="mxfp8"),
    "fsdp_packed_nvfp4": partial(packed, weight="nvfp4", activation="nvfp4"),
    "fsdp_packed_nvfp4_with_adapters": partial(packed_with_adapters, fmt="nvfp4"),
    "fsdp_packed_nvfp4_along_the_sharded_axis": partial(packed_along_the_sharded_axis, fmt="nvfp4"),
    "fsdp_one_tensor_scale_over_all_shards": one_tensor_scale_over_all_shards,
    "fsdp_packed_under_modes": packed_under_modes,
    "fsdp_packed_with_adapters": packed_with_adapters,
    "fsdp_packed_offloaded": partial(packed_with_adapters, offload_policy=OFFLOAD),
    "fsdp_packed_along_the_sharded_axis": packed_along_the_sharded_axis,
    "fsdp_guard": guard,
}
