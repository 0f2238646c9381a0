"""Models on text: windows of tokens, perplexity, and KL from a reference."""

import functools
import math
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from ...calibration.outputs import summed_kl
from ...checkpoint.reading import Checkpoint
from ...common.progress import progress
from ...common.records import Chat
from ...common.text import Text
from ...tensor.core import MXTensor
from ...workflow.comparison import Comparison, compare
from ...workflow.patterns import Configs
from ...workflow.quantize import quantize_
from .internals import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from .pretrained import class_and_config, from_pretrained

# Tokens at the end of a piece of text may differ from those of the whole.
_MARGIN = 64


class Sample(NamedTuple):
    """The start of a text, to be cut into so many `windows` of `length` tokens."""

    text: Text
    windows: int
    length: int | None
    """None is 512, or all that the model takes if that is less."""


class Score(NamedTuple):
    tokens: int
    perplexity: float
    kl: float | None
    """From the reference, in nats a token."""


def tokenizer_of(folder: Path) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each kind of tokenizer fails in its own way.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load a tokenizer from {folder} ({cause}); copy the model's there") from None
    # Without its files, transformers makes one that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(f"{folder} has no tokenizer; copy the model's there")
    return tokenizer


def windows_of(sample: Sample, tokenizer: Any, config: Any) -> list[torch.Tensor]:
    """Each is [1, length], but the last may be shorter. If the tokenizer starts a text with a token, each has it."""
    limits = (getattr(config.get_text_config(), name, None) for name in ("max_position_embeddings", "max_seq_len"))
    limit = min(filter(None, limits), default=math.inf)
    # RoBERTa and its kin count positions from after the padding token.
    limit -= 2 * ("roberta" in config.model_type)
    length = sample.length or int(min(512, limit))
    if length > limit:
        raise ValueError(
            f"the model has {limit} positions, so it cannot take windows of {length} tokens; lower --window-length"
        )
    start = [token for token in tokenizer("a").input_ids[:1] if token in tokenizer.all_special_ids]
    step = length - len(start)
    wanted, size = sample.windows * step, 8 * sample.windows * length
    while True:
        text = sample.text.start(size, functools.partial(_in_template, tokenizer))
        tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if len(tokens) >= sample.windows * length + _MARGIN or len(text) < size:
            break
        size *= 2
    windows: list[torch.Tensor] = []
    at = 0
    while at < len(tokens) and len(windows) < sample.windows:
        # A chat template may have written the first token too.
        at += tokens[at : at + 1] == start
        windows.append(torch.tensor([start + tokens[at : at + step]]))
        at += step
    if not windows or windows[0].numel() < 2:
        raise ValueError("the text has fewer than two tokens; give a longer one")
    if len(tokens) < wanted:
        warnings.warn(f"the text has only {len(tokens):,} of the {wanted:,} tokens that were asked for", stacklevel=2)
    return [window for window in windows if window.numel() > 1]


def _in_template(tokenizer: Any, chat: Chat) -> str:
    if not tokenizer.chat_template:
        raise ValueError(f'{chat.place} has messages, but the model has no chat template; give records with "text"')
    try:
        return tokenizer.apply_chat_template(chat.messages, tools=chat.tools or None, tokenize=False)
    except Exception as error:  # A template is a program, and may raise anything.
        raise ValueError(
            f"{chat.place} does not fit the model's chat template ({error}); correct or remove it"
        ) from None


def _as_batch(window: torch.Tensor, config: Any) -> dict[str, torch.Tensor]:
    """A decoder beside an encoder is given the same text, after the token that it starts with."""
    if not getattr(config, "is_encoder_decoder", False):
        return {"input_ids": window}
    first = getattr(config, "decoder_start_token_id", None)
    shifted = window if first is None else torch.cat([window.new_tensor([[first]]), window[:, :-1]], 1)
    return {"input_ids": window, "decoder_input_ids": shifted}


def model_and_batches(source: Checkpoint, sample: Sample, device: torch.device) -> tuple[Any, list[Any]]:
    """The model is on the CPU, in the dtype that suits `device`."""
    model_class, config = class_and_config(source)
    if model_class.main_input_name != "input_ids":
        raise ValueError(f"{model_class.__name__} does not read text; call quantize_ with batches of its inputs")
    batches = [_as_batch(window, config) for window in windows_of(sample, tokenizer_of(source.path), config)]
    return loaded(source, device), batches


def calibrated_state(
    source: Checkpoint, configs: Configs, effort: Any, sample: Sample, device: torch.device
) -> dict[str, torch.Tensor]:
    """The packed weights and the tuned vectors, by their names in the model.

    That stays on the CPU, and its blocks visit `device`, unless the effort needs backward passes through all of it.
    """
    model, batches = model_and_batches(source, sample, device)
    if effort == "high":
        model.to(device)
    report = quantize_(model, configs, calibration=batches, calibration_device=device, effort=effort)
    state = model.state_dict(keep_vars=True)
    tuned = {id(state[name]) for name in report.tuned if name in state}
    # Those that are tied stay one tensor.
    changed = {id(t): t.detach().cpu() for t in state.values() if isinstance(t, MXTensor) or id(t) in tuned}
    return {name: changed[id(t)] for name, t in state.items() if id(t) in changed}


def evaluate(
    source: Checkpoint, reference: Checkpoint | None, sample: Sample, device: torch.device
) -> list[Score] | Comparison:
    """A causal language model's score, and then the reference's if there is one. Any other model is compared."""
    checkpoints, windows, are_causal = [source] if reference is None else [source, reference], [], []
    for checkpoint in checkpoints:
        model_class, config = class_and_config(checkpoint)
        name = model_class.__name__
        if model_class.main_input_name != "input_ids":
            raise ValueError(f"{name} does not read text; call mx_tensor.compare with its inputs")
        are_causal.append(name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
        if reference is None and not are_causal[0]:
            raise ValueError(f"{name} has no perplexity; name the unquantized model with --reference")
        windows.append(windows_of(sample, tokenizer_of(checkpoint.path), config))
    if are_causal[0] != are_causal[-1]:
        raise ValueError("only one of the two is a causal language model; give the model that was quantized")
    if [w.tolist() for w in windows[0]] != [w.tolist() for w in windows[-1]]:
        raise ValueError("the reference cuts this text into other tokens; give the model that was quantized")
    models = [loaded(checkpoint, device).to(device) for checkpoint in checkpoints]
    if not are_causal[0]:
        return compare(models[0], models[1], [_as_batch(window, config) for window in windows[0]])
    return scores(windows[0], *(predictions(model, windows[0]) for model in models))


def loaded(checkpoint: Checkpoint, device: torch.device) -> Any:
    transformers.logging.disable_progress_bar()
    # Many CPUs are slow in 16 bits.
    return from_pretrained(checkpoint.path, dtype=torch.float32 if device.type == "cpu" else "auto")


@torch.no_grad()
def predictions(model: Any, windows: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    """For each window, the log-probabilities of the next token at each position that has one."""
    for window in windows:
        yield model(window.to(model.device), use_cache=False).logits[0, :-1].float().log_softmax(-1)


def scores(windows: list[torch.Tensor], *models: Iterable[torch.Tensor]) -> list[Score]:
    """From the predictions of a model, or of a model and then its reference."""
    tokens, losses, kl = 0, torch.zeros(len(models), dtype=torch.float64), 0.0
    for window, *predicted in zip(progress(windows, "scoring", "window"), *models, strict=True):
        ours, theirs, following = predicted[0], predicted[-1], window[0, 1:, None].to(predicted[0].device)
        if ours.shape != theirs.shape:
            raise ValueError("the reference has another vocabulary; give the model that was quantized")
        tokens += len(following)
        losses -= torch.tensor([each.gather(1, following).sum().item() for each in predicted])
        kl += summed_kl(ours, theirs).item()
    first, *others = (losses / tokens).exp().tolist()
    return [Score(tokens, first, kl / tokens if others else None), *(Score(tokens, each, 0.0) for each in others)]
