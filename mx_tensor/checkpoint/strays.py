"""Parts of quantized weights that no layout has claimed. Without them, a reader would take codes for values."""

import re
from collections.abc import Container, Iterator

from .files.shards import Shards

_NEVER_CODES = ("F64", "F32", "F16", "BF16", "C64", "I64", "BOOL")
_CODES = ("weight", "weight_packed", "qweight", "blocks", "_data")
_QUANTIZERS_OWN = re.compile(
    r"(weight|input|output)_((global_)?scale(_2|_inv)?|zero_point)|weight_(packed|g_idx)|qweight|qzeros"
)
_LIKE_A_SCALE = re.compile(r".*(scale|zero_point).*|SCB")
_OF_A_TENSOR = re.compile(r"(.+)(\.[^.]+|_scales?|_scale_inv|_zero_point)")


def strays(shards: Shards, claimed: Container[str], wanted: Container[str], has_config: bool) -> Iterator[str]:
    """A dense model may well have a `scale` of its own, so a name alone is not enough.

    `wanted` are the names of the model's tensors, if it is known. A checkpoint with a config goes to transformers,
    which would drop what it does not know.
    """

    def holds_codes(name: str) -> bool:
        return name in shards.tensors and shards.tensors[name].dtype not in _NEVER_CODES

    for name in shards.tensors:
        if name in claimed or name in wanted:
            continue
        leaf = name.rpartition(".")[2]
        layer = name.removesuffix(leaf)
        codes = [layer + each for each in _CODES if holds_codes(layer + each)]
        part = _OF_A_TENSOR.fullmatch(name)
        if (
            (_QUANTIZERS_OWN.fullmatch(leaf) and (codes or (has_config and _is_matrix(shards, f"{layer}weight"))))
            or (_LIKE_A_SCALE.fullmatch(leaf) and any(each not in claimed for each in codes))
            or (part and (holds_codes(part[1]) or holds_codes(f"{part[1]}_blocks")))
        ):
            yield name


def _is_matrix(shards: Shards, name: str) -> bool:
    return name in shards.tensors and len(shards.tensors[name].shape) >= 2
