"""Telling a kernel that this Triton cannot build from one that fails as it runs. Nothing here needs Triton."""

import contextlib
import sys
from collections.abc import Iterator


class CompileError(RuntimeError):
    """The installed Triton cannot import or compile a kernel, which has therefore not run."""


@contextlib.contextmanager
def compiling(what: str) -> Iterator[None]:
    try:
        yield
    except CompileError:
        raise
    except Exception as error:  # A change in Triton can show as an error of any type.
        root: BaseException = error
        while root.__cause__ is not None:
            root = root.__cause__
        # Triton quotes the kernel's source, and puts the reason last.
        cause = str(root).strip().rpartition("\n")[2]
        version = getattr(sys.modules.get("triton"), "__version__", "")
        raise CompileError(f"Triton {version} cannot compile {what} ({type(root).__name__}: {cause})") from error
