"""A tokenizer, as the keys from which llama.cpp rebuilds it."""

import contextlib
import json
import os
import warnings
from typing import Any

import gguf
import transformers
from gguf import TokenType

from ....checkpoint.files.paths import expanded
from ....checkpoint.layouts.layout import Json
from ....common.messages import listed
from ..language import tokenizer_of
from .pre_tokenizers import adds_space_prefix, pre_tokenizer_of

_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_KNOWN_STOPS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>")
"""llama.cpp stops at these without being told."""


def load_tokenizer(given: Any) -> tuple[Any, Json]:
    """From a tokenizer, a folder or a name on the Hub. Gives it, and its steps as in a tokenizer.json."""
    is_place = isinstance(given, str | os.PathLike)
    tokenizer = given
    if is_place:
        given = expanded(given) if expanded(given).is_dir() else os.fspath(given)
        try:
            tokenizer = tokenizer_of(given)
        except ValueError as error:
            raise ValueError(f"a GGUF file holds the tokenizer, but {error}, or give tokenizer= to export") from None
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise TypeError(f"tokenizer must be one of transformers', a folder or a name, not {type(tokenizer).__name__}")
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise ValueError(
            f"the gguf layout cannot hold a {type(tokenizer).__name__}; give a BPE tokenizer that has a tokenizer.json"
        )
    # transformers rebuilds a tokenizer by its class, and can lose a step that the model was trained with, such as
    # SmolLM2's splitting of digits.
    with contextlib.suppress(OSError):
        if is_place and (file := transformers.utils.cached_file(given, "tokenizer.json")):
            backend = type(backend).from_file(file)
    return tokenizer, json.loads(backend.to_str())


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Any, steps: Json, config: Any, stops: list[int]) -> None:
    """`stops` are the tokens that end a generation."""
    model = steps["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        kind = "BPE with marks on parts of words" if model["type"] == "BPE" else model["type"]
        raise ValueError(f"the gguf layout holds plain BPE tokenizers, not {kind}; use another layout")
    tokens, types = _tokens(tokenizer, model, config.vocab_size)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if model["byte_fallback"]:
        if missing := _BYTES - model["vocab"].keys():
            raise ValueError(f"llama.cpp needs a token for each byte, and the tokenizer lacks {listed(missing)}")
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(adds_space_prefix(steps))
        writer.add_token_scores(_scores(tokens, model["merges"]))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer_of(steps))
        if not model["merges"]:
            raise ValueError("llama.cpp needs a tokenizer's merges, and this one has none; give the model's own")
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    _add_special_tokens(writer, tokenizer, config, [stop for stop in stops if 0 <= stop < len(tokens)], tokens)
    if isinstance(template := tokenizer.chat_template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if template:
        writer.add_chat_template(template)


def _tokens(tokenizer: Any, model: Json, rows: int) -> tuple[list[str], list[TokenType]]:
    """One for each row of the embedding, which often has some to spare."""
    found = {
        index: (text, TokenType.BYTE if model["byte_fallback"] and text in _BYTES else TokenType.NORMAL)
        for text, index in model["vocab"].items()
    }
    added = tokenizer.added_tokens_decoder
    for index, token in added.items():
        # llama.cpp finds and prints these as they are, without SentencePiece's sign for a space.
        text = token.content.replace("▁", " ") if model["byte_fallback"] and not token.special else token.content
        found[index] = text, TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    if model["byte_fallback"] and (unknown := tokenizer.unk_token_id) in found:
        found[unknown] = found[unknown][0], TokenType.UNKNOWN
    if beyond := [text for index, (text, _) in found.items() if index >= rows]:
        raise ValueError(
            f"the model has {rows} tokens, and none for the tokenizer's {listed(beyond)}; give its own tokenizer, or "
            "call resize_token_embeddings before quantize_"
        )
    if loose := [token.content for token in added.values() if token.lstrip or token.rstrip or token.single_word]:
        warnings.warn(f"llama.cpp will match {listed(loose)} without the tokenizer's rules for spaces", stacklevel=2)
    pairs = [found.get(index) or (f"[PAD{index}]", TokenType.UNUSED) for index in range(rows)]
    return [text for text, _ in pairs], [kind for _, kind in pairs]


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """SentencePiece joins the pair whose result scores highest, so a token scores by its earliest merge."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _add_special_tokens(
    writer: gguf.GGUFWriter, tokenizer: Any, config: Any, stops: list[int], tokens: list[str]
) -> None:
    def first(*candidates: Any) -> int | None:
        return next((index for index in candidates if isinstance(index, int) and 0 <= index < len(tokens)), None)

    bos, eos = first(tokenizer.bos_token_id, config.bos_token_id), first(tokenizer.eos_token_id, *stops)
    others = [stop for stop in dict.fromkeys(stops) if stop != eos and tokens[stop] not in _KNOWN_STOPS]
    ids = {"bos": bos, "eos": eos, "unk": tokenizer.unk_token_id, "pad": tokenizer.pad_token_id}
    for kind, index in (ids | dict(zip(("eot", "eom"), others, strict=False))).items():
        if index is not None:
            getattr(writer, f"add_{kind}_token_id")(index)
    if others[2:]:
        warnings.warn(f"GGUF has no room to say that {listed(tokens[i] for i in others[2:])} ends a text", stacklevel=2)

    bare, whole = (tokenizer("a", add_special_tokens=adds).input_ids for adds in (False, True))
    ways = [(start, end) for start in (False, True) for end in (False, True)]
    if (way := next(((s, e) for s, e in ways if whole == [bos] * s + bare + [eos] * e), None)) is None:
        raise ValueError(
            f"llama.cpp adds only bos and eos to a text, but the tokenizer makes {[tokens[i] for i in whole]} of 'a'; "
            "correct its bos_token and eos_token"
        )
    writer.add_add_bos_token(way[0])
    writer.add_add_eos_token(way[1])
