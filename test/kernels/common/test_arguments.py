import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline

from mx_tensor import as_bytes, to_mx


def test_as_bytes_is_a_view_that_leaves_the_tensor_alone():
    t = to_mx(torch.ones(64, 3), axis=0)
    scale = t.scale[:, ::2]
    view = as_bytes(scale)
    assert (view.tolist(), view.data_ptr(), view.stride()) == ([[119] * 2] * 2, scale.data_ptr(), scale.stride())
    assert scale.dtype == torch.float8_e8m0fnu
    assert as_bytes(t.qdata).eq(0x78).all()
    with pytest.raises(TypeError) as error:
        as_bytes(t)
    assert_expected_inline(
        str(error.value),
        """as_bytes takes a tensor of one-byte elements, not a MXTensor of torch.float32; for an MXTensor, pass its qdata or its scale""",
    )


def test_the_tutorial_s_kernel_agrees_with_dequantize(kernel_device):
    root = Path(__file__).parents[3]
    command, env = [sys.executable, root / "tutorials/write_a_kernel.py"], os.environ | {"PYTHONPATH": str(root)}
    ours, theirs = (line.split()[-4:] for line in subprocess.check_output(command, env=env, text=True).splitlines())
    assert ours[3] == theirs[3] == "nan"
    assert list(map(float, ours[:3])) == pytest.approx(list(map(float, theirs[:3])), abs=0.002)
