"""Runs scenarios on several ranks: `python ranks.py FOLDER DEVICE SIZES [SCENARIO...]`, such as `out cpu 2,3`.

Worlds run in turn and share the folder, so a later one can resume a checkpoint. Each rank logs its outcomes there.
The repository and its test folder must be on PYTHONPATH.
"""

import datetime
import json
import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from distributed import checkpoint_scenarios, fsdp_scenarios, parallel_scenarios
from distributed.world import World
from torch.distributed.device_mesh import init_device_mesh

SCENARIOS = {**fsdp_scenarios.SCENARIOS, **parallel_scenarios.SCENARIOS, **checkpoint_scenarios.SCENARIOS}
# Slow, and about options that a third rank does not change.
NOT_ON_THREE_RANKS = ("_compiled", "_offloaded", "_recomputed", "_kept_after_forward")


def run_rank(rank, size, folder, device, names):
    torch.set_num_threads(1)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        store=dist.FileStore(str(folder / f"store_{size}"), size),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=60),
    )
    if device == "cuda":
        torch.cuda.set_device(0)
    world = World(rank, size, device, init_device_mesh(device, (size,)), folder)
    outcomes = dict.fromkeys(names, "did not finish")
    for name in names:
        torch.manual_seed(0)
        start = time.monotonic()
        try:
            SCENARIOS[name](world)
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
        sys.stdout.write(f"rank {rank} of {size}, {time.monotonic() - start:.1f} s, {name}: {outcomes[name]}\n")
        sys.stdout.flush()
        (folder / f"outcomes_{size}_{rank}.json").write_text(json.dumps(outcomes))
        # After a failure the ranks may be in different collectives, and gloo would wait or abort.
        if outcomes[name] != "passed" and size > 1:
            os._exit(1)
    dist.destroy_process_group()


def main(folder, device, sizes, *names):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    for size in map(int, sizes.split(",")):
        usual = [name for name in SCENARIOS if size < 3 or not name.endswith(NOT_ON_THREE_RANKS)]
        arguments = size, Path(folder), device, names or usual
        if device == "cuda":
            run_rank(0, *arguments)
            continue
        # Forked, because importing torch takes longer than the scenarios.
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=run_rank, args=(rank, *arguments)) for rank in range(size)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
