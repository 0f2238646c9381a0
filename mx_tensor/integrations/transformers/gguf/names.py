"""Which of a model's or a checkpoint's tensors make up each of a GGUF file's."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import gguf
import torch

from ....common.messages import listed
from .families import Family

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_EXPERTS = re.compile(r"model\.layers\.(\d+)\.\w+\.experts\.(?:(\d+)\.)?(\w+)(?:\.weight)?")
# transformers joins gate and up in one stack. Its checkpoints have a matrix for each expert, under either set of names.
_PROJECTIONS = {"gate_up_proj": ("gate", "up"), "w1": ("gate",), "w3": ("up",), "w2": ("down",)}
_PROJECTIONS |= {f"{kind}_proj": (kind,) for kind in ("gate", "up", "down")}
Read = Callable[[str], torch.Tensor]


class Piece(NamedTuple):
    """One of so many equal `shares` of a tensor's rows."""

    name: str
    share: int = 0
    shares: int = 1

    def read(self, read: Read) -> torch.Tensor:
        return read(self.name).chunk(self.shares, -2)[self.share] if self.shares > 1 else read(self.name)


class Entry(NamedTuple):
    """A tensor of the file."""

    name: str
    pieces: list[Piece]
    """One, or one for each expert."""
    is_stacked: bool = False
    """Whether the pieces lie along a new first axis."""
    rotary_heads: int | None = None
    """For rows that llama.cpp rotates in neighbouring pairs, where transformers pairs the halves of each head."""


def entries_of(names: Collection[str], known: Collection[str], family: Family, config: Any) -> Iterator[Entry]:
    """`known` are the names of a plain model of this config, with its experts in stacks."""
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.architecture)
    table = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    experts: dict[str, dict[int | None, Piece]] = {}
    unknown = []
    for name in names:
        found = _EXPERTS.fullmatch(name) if family.expert_width else None
        if found and found[3] in _PROJECTIONS and int(found[1]) < config.num_hidden_layers:
            kinds, expert = _PROJECTIONS[found[3]], None if found[2] is None else int(found[2])
            for share, kind in enumerate(kinds):
                experts.setdefault(f"blk.{found[1]}.ffn_{kind}_exps.weight", {})[expert] = Piece(
                    name, share, len(kinds)
                )
        elif name in known and (ours := table.get_name(name, try_suffixes=(".weight", ".bias"))):
            rotary_heads = heads.get(ours.split(".")[-2]) if family.architecture == "llama" else None
            yield Entry(ours, [Piece(name)], rotary_heads=rotary_heads)
        else:
            unknown.append(name)
    if unknown:
        raise ValueError(
            f"the gguf layout has no place for {listed(unknown)}, which a plain {family.model_class} lacks; remove "
            "what the model does not need, or use the layout mx_tensor"
        )
    for ours, pieces in experts.items():
        if None in pieces:
            yield Entry(ours, [pieces[None]])
        else:
            yield Entry(ours, [pieces[expert] for expert in range(config.num_local_experts)], is_stacked=True)


def tensor_scale_name(entry: Entry, family: Family, config: Any) -> str:
    """Raises where llama.cpp would not apply one rightly, which it mostly does without a word."""
    kind = entry.name.split(".")[-2]
    if not family.takes_tensor_scales:
        place = f"in a {family.model_class}"
    elif kind in ("token_embd", "ffn_gate_inp"):
        place = "of an embedding or a router"
    elif kind.startswith("ffn_") and config.model_type == "llama" and config.mlp_bias:
        place = "of an MLP with biases"
    else:
        return entry.name.removesuffix("weight") + "scale"
    raise ValueError(
        f"the gguf layout cannot hold {entry.pieces[0].name}: llama.cpp does not rightly apply nvfp4's tensor scale "
        f"{place}. Quantize it to mxfp4, or leave it dense"
    )
