import importlib.util
import os

import pytest
import torch

from mx_tensor.backends.common.hardware import hardware_of

GPU = hardware_of.__wrapped__(torch.device("cuda", 0)) if torch.cuda.is_available() else None
ON_GPU = GPU is not None and GPU.prefers_kernels
ON_OTHER_GPU = ON_GPU and not GPU.architecture.wgmma
if not ON_GPU:
    # Read when Triton is imported. Without a GPU, the kernel tests still launch every kernel.
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU that the kernels run on")
    if item.get_closest_marker("hopper") and ON_OTHER_GPU:
        pytest.skip("needs a Hopper GPU")
    if item.get_closest_marker("block_scaled") and not (ON_GPU and GPU.architecture.block_scaled):
        pytest.skip("needs a GPU with block-scaled matrix instructions")
    if item.get_closest_marker("subnormals") and ON_GPU and GPU.architecture.name == "gfx90a":
        pytest.skip("this GPU's matrix instructions flush subnormals")
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Tests force the backends that Hopper has. Another GPU runs those that it has too."""
    try:
        return (yield)
    except RuntimeError as error:
        if ON_OTHER_GPU and "cannot serve" in str(error) and not item.get_closest_marker("block_scaled"):
            pytest.skip(str(error))
        raise


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def casts_in_plain_torch(monkeypatch):
    """On a CPU, in place of the C kernels."""
    monkeypatch.setattr("mx_tensor.backends.common.casts._takes_cpu_kernel", lambda *_: False)


@pytest.fixture(scope="session")
def kernel_device():
    """Where Triton kernels run: the GPU, or else the CPU under the interpreter."""
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    if not ON_GPU:
        patch_the_language_once_a_launch()
    return "cuda" if ON_GPU else "cpu"


@pytest.fixture(scope="session")
def download():
    """Gives the folder of a model on the Hub. Only a failure to fetch it skips a test, not one to load it."""
    hub = pytest.importorskip("huggingface_hub")

    def folder_of(name):
        if name.endswith("/all-MiniLM-L6-v2") and "MX_TEST_ENCODER" in os.environ:
            return os.environ["MX_TEST_ENCODER"]
        try:
            return hub.snapshot_download(
                name,
                allow_patterns=["*.json", "*.txt", "model.safetensors"],
                ignore_patterns=["onnx/*", "openvino/*", "runs/*"],
            )
        except OSError as error:
            pytest.skip(f"{name} could not be downloaded: {error}")

    return folder_of


def patch_the_language_once_a_launch():
    """The interpreter does so again for each call of a device function, which is a third of its time."""
    from triton.runtime import interpreter

    patch, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in modules:
            modules.add(function.__module__)
            return patch(function)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = lambda *args, **kwargs: modules.clear() or launch(*args, **kwargs)
