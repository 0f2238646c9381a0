"""Speed of has_nan: against streaming on a GPU, and against `isnan().any()` there and on one CPU thread."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
from timing import microseconds

from mx_tensor import has_nan

DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float16, torch.bfloat16)


def without_nan(size: int, dtype: torch.dtype, device: str) -> torch.Tensor:
    """`size` bytes, which every check must read to the end. They start off a word's boundary."""
    return torch.randint(0x7B, (size + dtype.itemsize,), dtype=torch.uint8, device=device).view(dtype)[1:]


def with_torch(t: torch.Tensor) -> torch.Tensor:
    return t.isnan().any()


def cpu_microseconds(call: Callable[[], object]) -> float:
    start = time.thread_time()
    call()
    return (time.thread_time() - start) * 1e6


def on_gpu() -> None:
    x = torch.randn(2**29, dtype=torch.bfloat16, device="cuda")
    streaming = 2 * x.nbytes / microseconds([x.neg])
    print(f"{torch.cuda.get_device_name()}, 1 GiB. Negating it streams {streaming / 1e6:.2f} TB/s.")
    for dtype in DTYPES:
        t = without_nan(2**30, dtype, "cuda")
        ours, theirs = (microseconds([functools.partial(check, t)]) for check in (has_nan, with_torch))
        rate = t.nbytes / ours
        print(f"  {dtype!s:22} {rate / 1e6:.2f} TB/s, {rate / streaming:.0%} of streaming, {theirs / ours:.1f}x isnan")


def on_cpu() -> None:
    torch.set_num_threads(1)
    print("One CPU thread, 64 MiB.")
    for dtype in DTYPES:
        t = without_nan(2**26, dtype, "cpu")
        # In turns, so that a busy moment slows both alike.
        times = [[cpu_microseconds(functools.partial(check, t)) for check in (has_nan, with_torch)] for _ in range(7)]
        ours, theirs = (statistics.median(column) for column in zip(*times, strict=True))
        print(f"  {dtype!s:22} {t.nbytes / ours / 1e3:.1f} GB/s, {theirs / ours:.1f}x isnan")


if __name__ == "__main__":
    print(f"torch {torch.__version__}")
    on_gpu() if torch.cuda.is_available() else on_cpu()
