"""A wheel that is built from the source distribution, and used away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
USE = """
import sys, torch, mx_tensor
x, weight = torch.ones(1, 64), mx_tensor.to_mx(torch.ones(2, 64), "mxfp4")
print(mx_tensor.__file__, torch.nn.functional.linear(x, weight).tolist(), mx_tensor.explain_route(x, weight), sep="\\n")
assert sys.float_info.min / 2 > 0, "loading the kernels has made the process flush subnormals"
nan = mx_tensor.to_mx(torch.full((2, 64), torch.nan), "mxfp4")
assert nan.dequantize().isnan().all() and torch.nn.functional.linear(x, nan).isnan().all()
"""


@pytest.mark.parametrize(
    ("compiler", "route"),
    [("cc", "cpu: the weight is decoded"), ("no-such-compiler", "torch: the CPU kernels were not built")],
)
def test_a_wheel_runs_with_or_without_a_compiler(compiler, route, tmp_path):
    pytest.importorskip("build")
    if compiler == "cc" and not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "mx_tensor", source / "mx_tensor", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    settings = {"CC": compiler, "CFLAGS": "-Ofast -ffast-math -funsafe-math-optimizations"}
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], env=os.environ | settings, check=True)
    [wheel] = source.glob("dist/*-py3-none-*.whl")
    zipfile.ZipFile(wheel).extractall(site)
    # Without the site module, an editable install cannot supply what the wheel lacks.
    path = os.pathsep.join([str(site), *(each for each in sys.path if each.endswith("-packages"))])
    environment = os.environ | {"PYTHONPATH": path, "MX_TENSOR_CPU": ""}
    printed = subprocess.check_output([sys.executable, "-S", "-c", USE], cwd=tmp_path, env=environment, text=True)
    file, result, found = printed.splitlines()
    assert file.startswith(str(site)) and result == "[[64.0, 64.0]]" and found.startswith(route)
