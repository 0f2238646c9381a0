"""A conversation with a language model, streamed as it is generated."""

import math
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

from ....checkpoint.reading import Checkpoint
from ..internals import GenerationMixin
from ..language import loaded, tokenizer_of
from ..pretrained import class_and_config
from .optimize import optimize_for_generation_


class PromptError(ValueError):
    """The conversation can go on, with another prompt."""


class Answer(NamedTuple):
    tokens: int
    seconds_to_first: float
    tokens_a_second: float | None
    """After the first, which waits for the prompt. None if there was no other."""
    is_cut_short: bool


class _Stream(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._write = write
        self.tokens: list[int] = []
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.tokens += value.flatten().tolist()
            self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text)


class Conversation:
    """A model whose tokenizer has no chat template continues each text on its own."""

    def __init__(self, source: Checkpoint, device: torch.device, system: str | None) -> None:
        model_class, config = class_and_config(source)
        generates = issubclass(model_class, GenerationMixin) and model_class.main_input_name == "input_ids"
        if not generates or getattr(config, "is_encoder_decoder", False):
            raise ValueError(f"{model_class.__name__} does not predict the next token; give a causal language model")
        self._tokenizer = tokenizer_of(source.path)
        if not self._tokenizer.chat_template:
            if system is not None:
                raise ValueError(f"{source.path} has no chat template, so it takes no --system; leave that out")
            warnings.warn("this model has no chat template, so it only continues each text", stacklevel=2)
        self._start = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []
        self._positions = getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf
        self._model = loaded(source, device).to(device)
        self.report = optimize_for_generation_(self._model, False)
        if self.report.done:
            # So that compiling the kernels and capturing the graph are not timed as part of an answer.
            self._generate([0], min_new_tokens=3, max_new_tokens=3)

    def answer(self, text: str, most_tokens: int, write: Callable[[str], None]) -> Answer:
        """What was written before a KeyboardInterrupt stays in the conversation."""
        turns, ids = self._fitted([*self._turns, {"role": "user", "content": text}], most_tokens)
        stream, start = _Stream(self._tokenizer, write), time.perf_counter()
        most_tokens = int(min(most_tokens, self._positions - len(ids)))
        try:
            self._generate(ids, max_new_tokens=most_tokens, streamer=stream)
        finally:
            if self._tokenizer.chat_template:
                said = self._tokenizer.decode(stream.tokens, skip_special_tokens=True)
                self._turns = [*turns, {"role": "assistant", "content": said}]
        count, first, last = len(stream.tokens), stream.times[0], stream.times[-1]
        is_cut_short = count == most_tokens and stream.tokens[-1] not in self._ends
        return Answer(count, first - start, (count - 1) / (last - first) if last > first else None, is_cut_short)

    @property
    def _ends(self) -> list[int]:
        """A fine-tuned model often has the end of its turn only in its tokenizer."""
        own = self._model.generation_config.eos_token_id
        ends = [*(own if isinstance(own, list) else [own]), self._tokenizer.eos_token_id]
        return [token for token in dict.fromkeys(ends) if token is not None]

    def _generate(self, ids: list[int], **options: Any) -> None:
        prompt = torch.tensor([ids], device=self._model.device)
        ends = {"eos_token_id": self._ends, "pad_token_id": self._ends[0]} if self._ends else {}
        self._model.generate(prompt, attention_mask=torch.ones_like(prompt), num_beams=1, **ends, **options)

    def _fitted(self, turns: list[dict[str, str]], most_tokens: int) -> tuple[list[dict[str, str]], list[int]]:
        """Without as many of the oldest turns as it takes to leave room for an answer; and the prompt for that."""
        room, count = min(most_tokens, self._positions / 2), len(turns)
        while len(ids := self._prompt(turns)) + room > self._positions and turns[2:]:
            turns = turns[2:]
        if len(ids) >= self._positions:
            raise PromptError(
                f"the prompt has {len(ids):,} tokens, and the model takes {self._positions:,}; shorten it"
            )
        if not ids:
            raise PromptError("the prompt has no tokens; give some text")
        if len(turns) < count:
            warnings.warn(f"the model takes {self._positions:,} tokens, so it forgets the oldest turns", stacklevel=2)
        return turns, ids

    def _prompt(self, turns: list[dict[str, str]]) -> list[int]:
        if not self._tokenizer.chat_template:
            return self._tokenizer(turns[-1]["content"], verbose=False).input_ids
        text = self._tokenizer.apply_chat_template(self._start + turns, add_generation_prompt=True, tokenize=False)
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
