import copy
import warnings
from functools import partial

import pytest
import torch
from distributed.fsdp_scenarios import step
from distributed.world import assert_near, assert_same_bytes, whole
from expecttest import assert_expected_inline
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from mx_tensor import MXInferenceConfig, MXQATConfig, MXTrainingConfig, configure_fsdp_, on_fallback, to_mx

# In fp8, a value rounds alike in almost any block, so a wrong block would not show.
TRAINING = MXTrainingConfig(weight="mxfp4", activation="mxfp4", gradient="mxfp4")
PACKED = MXInferenceConfig(weight="mxfp4", activation="mxfp8")


def parallel(model, mesh, layout=None, **options):
    # From a plain tensor, torch cannot tell the width of an uneven activation.
    column = ColwiseParallel(input_layouts=layout, use_local_output=False)
    plan = {"0": column, "1": RowwiseParallel(output_layouts=layout)}
    return parallelize_module(copy.deepcopy(model), mesh, plan, **options)


def check_gradients(model, alone):
    for p, expected in zip(model.parameters(), alone.parameters(), strict=True):
        if expected.requires_grad:
            assert_near(p.grad, expected.grad)


def check(model, alone, x):
    for pair in zip(step(model, x), step(alone, x), strict=True):
        assert_near(*pair)
    check_gradients(model, alone)


def training(world, missing):
    alone = world.model(TRAINING, 40, 128 * world.size - missing, 24)
    model, x = parallel(alone, world.mesh), world.batch(0, 40).view(2, 16, 40)
    check(model, alone, x)
    assert [p.grad.placements for p in model.parameters()] == [p.placements for p in model.parameters()]
    with CommDebugMode() as communication:
        step(model, x)
    assert all("all_reduce" in str(op) for op in communication.get_comm_counts())
    assert communication.get_total_counts() == 2 or world.size == 1


def training_with_cut_blocks(world):
    alone = world.model(TRAINING, 40, 70, 24)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(parallel(alone, world.mesh), alone, world.batch(0, 40))
    assert any("every rank gathers it" in str(warning.message) for warning in caught) == (world.size > 1)


def sequence_parallel(world, config):
    """Each rank's tokens are no whole block, which the weight gradient must not notice."""
    alone = world.model(config, 40, 128 * world.size, 24)
    model, x = parallel(alone, world.mesh, Shard(0)), world.batch(0, 40, tokens=12 * world.size).requires_grad_()
    mine = slice(12 * world.rank, 12 * world.rank + 12)
    my_x = x[mine].detach().requires_grad_()
    my_y, y = model(my_x), alone(x)
    for out in (my_y, y):
        out.square().sum().backward()
    assert_near(my_y, y[mine])
    assert_near(my_x.grad, x.grad[mine])
    check_gradients(model, alone)


def packed(world, fmt, missing, **options):
    alone = world.model(MXInferenceConfig(weight=fmt, activation="mxfp8"), 40, 32 * world.size - missing, 24)
    x = world.batch(0, 40).view(2, 16, 40)
    with on_fallback("raise"):
        model = parallel(alone, world.mesh, **options)
        for axis, (layer, reference) in enumerate(zip(model, alone, strict=True)):
            assert_same_bytes(layer.weight.to_local(), reference.weight.chunk(world.size, axis)[world.rank])
            assert_same_bytes(whole(layer.weight), reference.weight)
        with torch.no_grad():
            assert_near(model(x), alone(x))
    check(model, alone, x)


def packed_with_odd_shapes(world):
    alone, x = world.model(PACKED, 70, 2), world.batch(0, 70)
    model = parallelize_module(copy.deepcopy(alone), world.mesh, {"0": ColwiseParallel(output_layouts=Replicate())})
    assert_near(model(x), alone(x))
    first, mine = (to_mx(world.batch(rank, 70), "mxfp6") for rank in (0, world.rank))
    assert_same_bytes(distribute_tensor(mine, world.mesh, [Replicate()]).to_local(), first)
    if world.size > 1:
        with pytest.raises(ValueError) as error:
            parallelize_module(alone, world.mesh, {"0": RowwiseParallel()})
        assert_expected_inline(str(error.value).replace(f"of {-(-70 // world.size)} ", "of SOME "), """cannot shard mxfp4 of shape (2, 70) into pieces of SOME along axis 1: that would cut its blocks of 32. Use a number of ranks or a block_size that keeps blocks whole, shard the other axis, or leave this layer unsharded""")  # fmt: skip


def rotated(world, config_class):
    config, x = config_class(weight="mxfp4", activation="mxfp8", hadamard=64), world.batch(0, 64)
    alone = world.model(config, 64, 64 * world.size, 24)
    check(parallel(alone, world.mesh), alone, x)
    assert_near(world.sharded(alone)(x), alone(x))
    if world.size == 2 and config_class is MXInferenceConfig:
        with pytest.raises(ValueError) as error:
            parallelize_module(alone, world.mesh, {"0": RowwiseParallel()})
        assert_expected_inline(str(error.value), """cannot shard mxfp4 of shape (128, 64) into pieces of 32 along axis 1: that would cut its rotated groups of 64. Use a number of ranks or a hadamard that keeps rotated groups whole, shard the other axis, or leave this layer unsharded""")  # fmt: skip


def with_fsdp(world, config):
    """Four ranks make a 2 x 2 mesh, and any other number a mesh for each way round."""
    for shape in {(2, 2)} if world.size == 4 else sorted({(world.size, 1), (1, world.size)}):
        mesh = init_device_mesh(world.device, shape, mesh_dim_names=("data", "tensor"))
        alone = world.model(config, 40, 128 * shape[1], 25)
        model = fully_shard(parallel(alone, mesh["tensor"]), mesh=mesh["data"], reshard_after_forward=True)
        trains = isinstance(config, MXTrainingConfig)
        assert len(configure_fsdp_(model, mx_all_gather=trains, check_nan=True)) == 2 * trains
        for _ in range(2):
            check(model, alone, world.batch(0, 40))


def compiled(world, config):
    alone = world.model(config, 40, 128 * world.size, 24)
    backend = "inductor" if world.device == "cuda" else "aot_eager"
    check(torch.compile(parallel(alone, world.mesh), backend=backend, fullgraph=True), alone, world.batch(0, 40))


SCENARIOS = {
    "parallel_training": partial(training, missing=0),
    "parallel_training_uneven": partial(training, missing=1),
    "parallel_training_with_cut_blocks": training_with_cut_blocks,
    "parallel_training_of_sequences": partial(sequence_parallel, config=TRAINING),
    "parallel_training_with_fsdp": partial(with_fsdp, config=MXTrainingConfig()),
    "parallel_training_compiled": partial(compiled, config=TRAINING),
    "parallel_packed": partial(packed, fmt="mxfp8", missing=0),
    "parallel_packed_uneven": partial(packed, fmt="mxfp4", missing=1),
    "parallel_packed_from_local_weights": partial(packed, fmt="mxfp6", missing=1, src_data_rank=None),
    "parallel_packed_with_odd_shapes": packed_with_odd_shapes,
    "parallel_packed_rotated": partial(rotated, config_class=MXInferenceConfig),
    "parallel_qat_rotated": partial(rotated, config_class=MXQATConfig),
    "parallel_packed_of_sequences": partial(sequence_parallel, config=PACKED),
    "parallel_packed_with_fsdp": partial(with_fsdp, config=PACKED),
    "parallel_packed_compiled": partial(compiled, config=PACKED),
}
