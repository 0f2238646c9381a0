"""What stands in for the model in transformers' decoding loop, for one call of `generate`."""

import math
from typing import Any

import torch

from ....torch_internals import dispatcher_is_watched
from .. import internals
from ..cache.cache import MXCache
from . import survey, turns
from .engine import Engine
from .families import windows_of
from .graphs import Graph
from .rings import PackedRings, Rings, why_not_from

_ARGUMENTS = {"input_ids", "position_ids", "attention_mask", "use_cache", "logits_to_keep", "return_dict"}


class StandIn:
    """The loop calls it for each token after the first. Everything else, with the prompt, goes to the model."""

    def __init__(self, model: Any, engine: Engine, prompt_length: int, max_length: int | None) -> None:
        self._model, self._engine, self._max_length = model, engine, max_length or math.inf
        self._steps = self._max_length - prompt_length
        self._is_first, self._is_ahead = True, False
        self._graph: Graph | None = None
        self._rings: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        name = internals.cache_argument(inputs)
        if self._is_first:
            self._is_first = False
            self._engine.note(survey.why_not(self._model) or _why_not_with(inputs, name) or self._start(inputs, name))
        if self._graph is None:
            return self._model(**inputs)
        if not self._is_ahead:
            self._launch(self._graph, inputs["input_ids"])
        self._graph.wait()
        self._rings.advance()
        self._is_ahead = False
        return internals.CausalLMOutputWithPast(logits=self._logits[:, None], **{name: inputs[name]})

    def look_ahead(self, input_ids: torch.Tensor, *_: Any, **__: Any) -> bool:
        """A stopping criterion that never stops. It starts the next step, which runs while the loop asks if it is done.

        If it is, the step has only written a slot of the rings that no kept token has.
        """
        turns.give_way()
        if self._graph is not None and input_ids.shape[1] < self._max_length:
            self._is_ahead = True
            self._launch(self._graph, input_ids)
        return False

    def _has_unfinished_sequences(self, *args: Any, **kwargs: Any) -> bool:
        """The loop's condition. The cache must be whole before a streamer tells another thread of the end."""
        goes_on = self._model._has_unfinished_sequences(*args, **kwargs)
        if not goes_on:
            if self._is_first:
                self._engine.note("the call ended with its first token")
            self.close()
        return goes_on

    def close(self) -> None:
        if self._graph is not None:
            self._graph.wait()
        if self._rings is not None:
            self._rings.hand_back()

    def _start(self, inputs: dict[str, Any], name: str) -> str | None:
        tokens, cache, mask = inputs["input_ids"], inputs[name], inputs.get("attention_mask")
        positions = inputs.get("position_ids")
        positions = tokens.new_full((1, 1), cache.get_seq_length()) if positions is None else positions
        kind = PackedRings if isinstance(cache, MXCache) else Rings
        self._rings = kind(cache, windows_of(self._model), positions[:, 0].expand(len(tokens)), mask, self._steps)
        self._rings.make_room()
        graph, self._storages = self._engine.graph_for(self._model, self._rings)
        if isinstance(graph, str):
            self._rings.hand_back()
            return graph
        self._graph, self._logits = graph, torch.empty_like(graph.logits)
        return None

    def _launch(self, graph: Graph, input_ids: torch.Tensor) -> None:
        self._rings.make_room()
        self._rings.inputs.tokens.copy_(input_ids[:, -1])
        graph.launch(self._rings.table, self._logits)


def why_not_before_the_prompt(config: Any, cache: Any, synced_gpus: bool) -> str | None:
    if config.disable_compile:
        return "the call has disable_compile=True"
    if config.output_attentions or config.output_hidden_states:
        return "the call asks for attentions or hidden states"
    if synced_gpus:
        return "the call has synced_gpus=True"
    return "autocast or a tracer is on" if dispatcher_is_watched() else why_not_from(cache)


def _why_not_with(inputs: dict[str, Any], name: str) -> str | None:
    given = {key for key, value in inputs.items() if value is not None and value is not False}
    if others := given - _ARGUMENTS - {name}:
        return f"the call passes {min(others)} to the model"
    cache, mask = inputs[name], inputs.get("attention_mask")
    length = cache.get_seq_length()
    if inputs["input_ids"].shape[1] != 1 or any(layer.get_seq_length() != length for layer in cache.layers):
        return "the call's cache does not hold all the earlier tokens"
    if mask is not None and mask.shape != (len(inputs["input_ids"]), length + 1):
        return "the call's attention mask does not have one value for each token"
    return why_not_from(cache)
