import subprocess
import sys
from pathlib import Path

import torch
from expecttest import assert_expected_inline

import mx_tensor
from mx_tensor.backends.common.architectures import architecture_named
from mx_tensor.backends.common.hardware import Hardware
from mx_tensor.cli.info import describe_hardware


def test_info_shows_versions_and_the_device():
    command = [sys.executable, "-m", "mx_tensor", "info"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    lines = result.stdout.splitlines()
    assert lines[0].split() == ["mx_tensor", mx_tensor.__version__]
    assert lines[2].split() == ["torch", torch.__version__]
    assert (torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu") in result.stdout


def test_info_shows_each_format_s_route():
    cards = [("NVIDIA B200", "sm_100", True), ("Tesla T4", "sm_75", True), ("NVIDIA A100", "sm_80", False)]
    records = (Hardware(name=name, architecture=architecture_named(a), has_triton=has) for name, a, has in cards)
    assert_expected_inline(
        "\n\n".join(map(describe_hardware, records)),
        """\
NVIDIA B200 (sm_100)
fp8 types: OCP; fp8 matrix instructions: yes; block-scaled ones: yes
Routes of a 4096 x 4096 bfloat16 layer, by the number of input rows:
weight      activation  1           32          256         8192
mxfp8_e4m3  -           triton      portable    dequantize  dequantize
mxfp8_e5m2  -           triton      portable    dequantize  dequantize
mxfp6_e2m3  -           triton      portable    dequantize  dequantize
mxfp6_e3m2  -           triton      portable    dequantize  dequantize
mxfp4       -           triton      portable    dequantize  dequantize
mxint8      -           triton      portable    dequantize  dequantize
nvfp4       -           triton      portable    dequantize  dequantize
mxfp4       mxfp8_e4m3  triton      portable    dot_scaled  dot_scaled
mxfp8_e4m3  mxfp8_e4m3  triton      scaled_mm   scaled_mm   scaled_mm
mxfp8_e5m2  mxfp8_e5m2  triton      portable    dot_scaled  dot_scaled
mxfp6_e2m3  mxfp6_e2m3  triton      portable    dequantize  dequantize
mxfp6_e3m2  mxfp6_e3m2  triton      portable    dequantize  dequantize
mxfp4       mxfp4       triton      scaled_mm   scaled_mm   scaled_mm
mxint8      mxint8      triton      portable    dequantize  dequantize
nvfp4       nvfp4       triton      portable    dot_scaled  dot_scaled

Tesla T4 (sm_75)
Every format takes the route torch: there are no kernels for sm_75.

NVIDIA A100 (sm_80)
fp8 types: none; fp8 matrix instructions: no; block-scaled ones: no
Every format takes the route torch: Triton is not installed (pip install triton).""",
    )
