"""Builds the CPU kernels. All else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel

SOURCES = Path("mx_tensor/kernels/cpu/c")
# These follow the user's CFLAGS. Fast math loses NaN, and once linked in it flushes subnormals in the whole process.
EXACT = ["-O3", "-fno-fast-math", "-fno-unsafe-math-optimizations"]


class WheelForAnyPython(bdist_wheel):
    """The library is loaded with ctypes, and uses nothing of Python's."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


kernels = Extension(
    "mx_tensor.kernels.cpu._compiled",
    sorted(path.as_posix() for path in SOURCES.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
    # The casts are bit-exact only if no multiplication is fused with an addition unasked.
    extra_compile_args=[*EXACT, "-std=gnu11", "-g0", "-ffp-contract=off", "-fno-trapping-math", "-fvisibility=hidden"],
    extra_link_args=EXACT,
    # For a file name without Python's version.
    py_limited_api=True,
    # Without a compiler the install succeeds, and plain torch serves.
    optional=True,
)
setup(ext_modules=[kernels], cmdclass={"bdist_wheel": WheelForAnyPython})
