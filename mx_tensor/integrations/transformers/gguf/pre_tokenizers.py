"""How a tokenizer prepares text for its merges. llama.cpp has a fixed set of ways, which a file chooses by name.

They are told apart by their steps, so a tokenizer with a vocabulary of its own is known too.
"""

import json
from typing import NoReturn

from ....checkpoint.layouts.layout import Json

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}


def _split_by(pattern: str) -> list[Json]:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, _BYTE_LEVEL | {"use_regex": False}]


# llama.cpp's name: the steps, and whether a word that is a token skips the merges.
_BYTE_LEVEL_WAYS = {
    "gpt-2": ([_BYTE_LEVEL], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _BYTE_LEVEL], False),
    "qwen2": (_split_by(rf"{_WORDS}|\p{{N}}|{_REST}"), False),
    "llama-bpe": (_split_by(_LLAMA3), True),
    "smaug-bpe": (_split_by(_LLAMA3), False),
    "tekken": (_split_by(_TEKKEN), True),
}
_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}
# The steps of SentencePiece, as older and newer files have them, and whether they put a space before the text.
_SENTENCEPIECE_WAYS = [
    ([{"type": "Prepend", "prepend": "▁"}, _SPACES], True),
    ([_SPACES], False),
    *(([_METASPACE | {"prepend_scheme": when}], when != "never") for when in ("first", "always", "never")),
]


def pre_tokenizer_of(tokenizer: Json) -> str:
    """For byte-level BPE."""
    # llama.cpp leaves out Qwen's NFC, which changes only text whose accents are not yet composed.
    steps = [step for step in _steps(tokenizer) if step != {"type": "NFC"}]
    way = steps, tokenizer["model"]["ignore_merges"]
    return next((name for name, known in _BYTE_LEVEL_WAYS.items() if known == way), None) or _refuse(tokenizer)


def adds_space_prefix(tokenizer: Json) -> bool:
    """For BPE that falls back on bytes."""
    for steps, adds in _SENTENCEPIECE_WAYS:
        if steps == _steps(tokenizer) and not tokenizer["model"]["ignore_merges"]:
            return adds
    _refuse(tokenizer)


def _steps(tokenizer: Json) -> list[Json]:
    def flat(step: Json | None) -> list[Json]:
        if step and step["type"] == "Sequence":
            return [each for inner in step.get("normalizers") or step.get("pretokenizers", ()) for each in flat(inner)]
        return [{key: value for key, value in step.items() if key != "trim_offsets"}] if step else []

    return flat(tokenizer["normalizer"]) + flat(tokenizer["pre_tokenizer"])


def _refuse(tokenizer: Json) -> NoReturn:
    steps = json.dumps(_steps(tokenizer)) + " with ignore_merges" * tokenizer["model"]["ignore_merges"]
    raise ValueError(
        f"the gguf layout does not know the pre-tokenizer {steps}, so llama.cpp would cut text into other tokens. It "
        f"knows those of SentencePiece, {', '.join(_BYTE_LEVEL_WAYS)}; use another layout"
    )
