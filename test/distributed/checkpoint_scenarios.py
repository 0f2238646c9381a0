"""Each world saves, and then loads what every world so far has saved, both on its ranks and in one process."""

from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from distributed.fsdp_scenarios import step
from distributed.parallel_scenarios import parallel
from distributed.world import assert_equal, assert_near, assert_same_bytes, whole
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)

from mx_tensor import MXInferenceConfig, MXTrainingConfig, configure_fsdp_


def saved(world, kind):
    folders = sorted(world.folder.glob(f"{kind}_*"))
    assert world.size < 3 or any(not folder.name.endswith(str(world.size)) for folder in folders)
    return folders


def trained(world):
    def start(is_sharded):
        model = world.model(MXTrainingConfig(), 40, 70, 2)
        if is_sharded:
            model = world.sharded(model)
            configure_fsdp_(model, mx_all_gather=True)
        return model, torch.optim.AdamW(model.parameters(), lr=1e-2)

    def train(model, optimizer, seed):
        step(model, world.batch(seed, 40))
        optimizer.step()
        optimizer.zero_grad()

    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    first = start(True)
    train(*first, 0)
    dcp.save(state_of(*first), checkpoint_id=world.folder / f"trained_{world.size}")
    torch.manual_seed(0)
    uninterrupted = start(False)
    for seed in (0, 1):
        train(*uninterrupted, seed)
    for folder in saved(world, "trained"):
        for is_sharded in (True, False):
            model, optimizer = start(is_sharded)
            state = state_of(model, optimizer)
            dcp.load(state, checkpoint_id=folder, no_dist=not is_sharded)
            set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
            train(model, optimizer, 1)
            for pair in zip(model.parameters(), uninterrupted[0].parameters(), strict=True):
                assert_near(*pair)


def packed(world, kind, **fields):
    # 191 is cut at block boundaries by 2 ranks and by 3, and leaves a short last block.
    config, widths = MXInferenceConfig(**fields), (40, 191, 2)
    alone, x = world.model(config, *widths), world.batch(0, 40)
    # No cast gives such a block, so a checkpoint of values would not bring it back.
    alone[0].weight._data[-1, :24] = 1

    def from_meta():
        return world.sharded(world._replace(device="meta").model(config, *widths)).to_empty(device=world.device)

    dcp.save(world.sharded(alone).state_dict(), checkpoint_id=world.folder / f"{kind}_fsdp_{world.size}")
    dcp.save(parallel(alone, world.mesh).state_dict(), checkpoint_id=world.folder / f"{kind}_parallel_{world.size}")
    for folder in saved(world, kind):
        fresh = world.model(config, *widths)
        for model in (from_meta(), parallel(fresh, world.mesh), fresh):
            state = model.state_dict()
            dcp.load(state, checkpoint_id=folder, no_dist=model is fresh)
            model.load_state_dict(state)
            for layer, reference in zip(model, alone, strict=True):
                assert_same_bytes(whole(layer.weight), reference.weight)
                assert_equal(layer.bias, reference.bias)
            assert_near(model(x), alone(x))
    full = get_model_state_dict(world.sharded(alone), options=StateDictOptions(full_state_dict=True))
    assert_same_bytes(full["0.weight"], alone[0].weight)


def shards_with_other_tensor_scales(world):
    """Each piece of a dense checkpoint is cast by itself."""
    dense = world.model(None, 40, 192, 2)
    dense[1].weight.data[0, 0] = 3
    dcp.save(parallel(dense, world.mesh).state_dict(), checkpoint_id=(folder := world.folder / f"dense_{world.size}"))
    state = world.model(MXInferenceConfig(weight="nvfp4"), 40, 192, 2).state_dict()
    if world.size > 1:
        with pytest.raises(dcp.CheckpointException, match="do not have one tensor scale"):
            dcp.load(state, checkpoint_id=folder, no_dist=True)


SCENARIOS = {
    "checkpoint_trained": trained,
    "checkpoint_packed": partial(packed, kind="packed", weight="mxfp6", activation="mxfp8"),
    "checkpoint_nvfp4": partial(packed, kind="nvfp4", weight="nvfp4"),
    "checkpoint_shards_with_other_tensor_scales": shards_with_other_tensor_scales,
}
