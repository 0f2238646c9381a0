import ctypes

import pytest
import torch

from mx_tensor.kernels.common import workspace

CPU = torch.device("cpu")


def test_scratch_is_reused_only_on_the_default_stream_and_never_by_two_calls_at_once():
    seen = []

    def launch(address, stream, depth):
        seen.append(address)
        if depth:
            run(stream, depth - 1)

    run = workspace.with_scratch(CPU, 64, launch)
    for stream, depth in [(0, 0), (0, 1), (7, 0)]:
        run(stream, depth)
    workspace.with_scratch(CPU, 2**26, launch)(0, 0)
    first, again, within, other_stream, large = seen
    assert first == again != within and not {other_stream, large} & {first, within}


@pytest.mark.parametrize("stream", [0, 7])
@pytest.mark.parametrize("size", [100, 3 * 2**20, 9 * 2**20])
def test_zeros_are_aligned_and_fresh_each_time(stream, size):
    take = workspace.zeros(CPU, size)
    for _ in range(6):
        address, held = take(stream)
        assert address % 16 == 0 and 0 <= address - held.data_ptr() <= held.nbytes - size
        assert ctypes.string_at(address, size) == bytes(size)
        ctypes.memset(address, 1, size)
