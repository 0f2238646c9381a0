"""The `Tables` of mx.h, made from the specification, so that the C knows little of any format."""

import contextlib
import functools
import sys
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from ...numerics.elements import element_values
from ...numerics.formats import Format

_CPU = torch.device("cpu")
_HEADROOM = 2.0**12


@contextlib.contextmanager
def _with_subnormals() -> Iterator[None]:
    """A table outlasts `torch.set_flush_denormal`. It is too small for torch to use another thread."""
    is_flushing = sys.float_info.min / 2 == 0
    if is_flushing:
        torch.set_flush_denormal(False)
    try:
        yield
    finally:
        if is_flushing:
            torch.set_flush_denormal(True)


@functools.cache
@_with_subnormals()
def tables(fmt: Format, dtype: torch.dtype) -> torch.Tensor:
    elements, limit = element_values(fmt, _CPU), torch.finfo(dtype).max
    scales = fmt.scale_type.values(torch.arange(256, device=_CPU))
    headroom = _HEADROOM if fmt.has_tensor_scale else 1.0
    steps = scales / headroom
    fp4_values = steps[:, None] * elements[:16]
    if not fmt.has_tensor_scale:
        fp4_values = fp4_values.clamp(-limit, limit).to(dtype).float()
    narrow = fp4_values.bfloat16()
    fp4_bytes = narrow.masked_fill_(narrow != fp4_values, torch.nan).view(torch.uint8).view(256, 16, 2).mT.flatten()
    # An int8's code -128 is beyond the largest.
    may_saturate = steps.double() * 2.0 ** (fmt.emax + 1) > limit
    unit = 2.0**-fmt.mantissa_bits if fmt.is_integer else 2.0 ** (14 + fmt.emin)
    factors = (steps * unit).masked_fill_(may_saturate, torch.nan)
    rest = scales.new_tensor([limit, headroom])
    fields = fp4_values.flatten(), fp4_bytes, factors, F.pad(elements, (0, 256 - len(elements))), scales, rest
    return torch.cat([field.view(torch.uint8) for field in fields])
