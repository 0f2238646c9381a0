import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline

from mx_tensor import configure_fsdp_

ROOT = Path(__file__).parents[2]
needs_distributed = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")


def run_worlds(subtests, folder, device, sizes):
    """One test holds all the scenarios, so that torch is imported once however the tests are spread over workers."""
    command = [
        sys.executable,
        str(Path(__file__).with_name("ranks.py")),
        str(folder),
        device,
        ",".join(map(str, sizes)),
    ]
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "test"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    # A forked rank cannot run backward once its parent has touched a GPU.
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    with subprocess.Popen(command, env=environment, start_new_session=True) as launcher:
        try:
            launcher.wait(timeout=500)
        finally:
            if launcher.returncode is None:
                os.killpg(launcher.pid, signal.SIGKILL)
    for size in sizes:
        outcomes = [json.loads((folder / f"outcomes_{size}_{rank}.json").read_text()) for rank in range(size)]
        for name in outcomes[0]:
            with subtests.test(name, ranks=size):
                failures = [
                    f"rank {rank}: {each[name]}" for rank, each in enumerate(outcomes) if each[name] != "passed"
                ]
                assert not failures, "\n".join(failures)
    assert launcher.returncode == 0


@needs_distributed
def test_two_and_three_ranks_match_one_process(subtests, tmp_path):
    run_worlds(subtests, tmp_path, "cpu", [2, 3])


@needs_distributed
@pytest.mark.gpu
def test_one_nccl_rank_matches_one_process(subtests, tmp_path):
    run_worlds(subtests, tmp_path, "cuda", [1])


def test_configure_needs_a_sharded_model():
    with pytest.raises(ValueError) as error:
        configure_fsdp_(torch.nn.Linear(2, 2), check_nan=True)
    assert_expected_inline(
        str(error.value), """no parameter of this model is sharded; call fully_shard before configure_fsdp_"""
    )
