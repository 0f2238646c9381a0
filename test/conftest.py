import importlib.util
import os

import pytest
import torch

ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
if not ON_HOPPER:
    # Read when Triton is imported. Without a GPU, the kernel tests still launch every kernel.
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_HOPPER:
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def kernel_device():
    """Where Triton kernels run: the GPU, or else the CPU under the interpreter."""
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    return "cuda" if ON_HOPPER else "cpu"
