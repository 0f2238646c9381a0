"""The projections of one input, which engines such as vLLM join into one matmul."""

import re
from collections import defaultdict
from collections.abc import Iterable

JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("to_q", "to_k", "to_v"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_GROUP_OF = {name: group for group in JOINED for name in group}
# PEFT's, and torch's for checkpointing and compiling, each move a layer down a level.
_WRAPPERS = re.compile(r"\.(base_layer|_\w+)(?=\.|$)")


def joined_by_engines(names: Iterable[str]) -> list[list[str]]:
    """Of the names of weights, in a model or a checkpoint, each group of two or more that belong together."""
    groups = defaultdict(list)
    for name in names:
        parent, _, layer = _WRAPPERS.sub("", name.removesuffix(".weight")).rpartition(".")
        if name.endswith(".weight") and layer in _GROUP_OF:
            groups[parent, _GROUP_OF[layer]].append(name)
    return [group for group in groups.values() if len(group) > 1]
