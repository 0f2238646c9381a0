"""What compressed-tensors can say, but transformers 5.27 or vLLM 0.35 would refuse, change or get wrong."""

from collections import defaultdict
from collections.abc import Iterator

import torch

from ....common.messages import listed
from ....numerics.formats import Format, as_format
from ....tensor.core import MXTensor
from ..layout import Export
from .schemes import EXPERT, NAME, Scheme

Schemes = dict[str, Scheme | None]
"""For every layer that has a matrix."""
_FUSED_IN_VLLM = {"q_proj": ("k_proj", "v_proj"), "gate_proj": ("up_proj",)}


def is_stack(name: str, t: torch.Tensor) -> bool:
    return name.rpartition(".")[0].endswith("experts") and t.ndim == 3


def schemes_of_experts(layers: Schemes) -> dict[str, set[Scheme | None]]:
    """For each module of experts that is stored as Linears."""
    found = defaultdict(set)
    for name, scheme in layers.items():
        if expert := EXPERT.fullmatch(name):
            found[expert["experts"]].add(scheme)
    return found


def caveats(export: Export, layers: Schemes) -> Iterator[str]:
    if any(is_stack(name, t) and not isinstance(t, MXTensor) for name, t in export.tensors.items()):
        yield "the experts stay dense, and transformers cannot read that in this layout"
    yield from _of_experts(schemes_of_experts(layers))
    for name, scheme in layers.items():
        parent, _, last = name.rpartition(".")
        if any(layers.get(f"{parent}.{other}", scheme) != scheme for other in _FUSED_IN_VLLM.get(last, ())):
            yield f"vLLM fuses {name} with {' and '.join(_FUSED_IN_VLLM[last])}, and needs one config for them all"
            break
    if any(s and s.weight.bits == 6 and s.activation not in (None, Format.mxfp8_e4m3) for s in layers.values()):
        yield "vLLM serves mxfp6 weights only with mxfp8 activations, or with none"
    specs = (t._spec for t in export.stored.values() if isinstance(t, MXTensor))
    if any(s.activation and s.activation_rounding != as_format(s.activation).best_rounding.value for s in specs):
        yield f"{NAME} does not record how activations are rounded, so each reader will use its default"


def _of_experts(experts: dict[str, set[Scheme | None]]) -> Iterator[str]:
    if mixed := [name for name, schemes in experts.items() if len(schemes) > 1]:
        yield f"vLLM needs one config for all the projections of {listed(mixed)}"
    if fp6 := [name for name, schemes in experts.items() if any(s and s.weight.bits == 6 for s in schemes)]:
        yield f"vLLM has no mxfp6 experts, so it cannot serve {listed(fp6)}; give them another format"
    if any(s and s.weight.bits == 8 for schemes in experts.values() for s in schemes):
        yield "transformers' own loader fails on mxfp8 experts in this layout; in Python, use mx_tensor.from_pretrained"
