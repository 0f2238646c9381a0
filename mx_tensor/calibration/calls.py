"""Batches from a function that runs the model: it runs once, and the calls that it makes are kept.

Every later run replays those. So all of them see the same tokens and noise, whatever the function samples.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .arguments import signature_of
from .batches import MOST_BATCHES, Batch, masks_in, with_tokens
from .decoding import continues, first_beams, generated_padding, uncached, with_encoder_inputs
from .overrides import shadowing
from .trees import copied, device_of, flatten, has_state, is_cache, tensors_in


class Calls:
    """The outermost calls of these models or their parts. The function is given the first model."""

    def __init__(self, models: Sequence[nn.Module], argument: str) -> None:
        self._models, self._argument = models, argument
        self._batches: list[Batch] = []
        self._depth = 0
        self._last: Batch | None = None
        """With all its beams."""
        self._prompt_length: int | None = None
        """If the last batch has grown from a shorter one."""
        self._encoded: tuple[Batch, Any] | None = None
        """The last call of a part, and what it gave."""

    def record(self, function: Callable[[Any], Any]) -> None:
        _check_takes_the_model(function, self._argument)
        with contextlib.ExitStack() as hooks:
            for model in self._models:
                self._listen(model, hooks)
            try:
                function(self._models[0])
            except Exception as error:
                error.args = (f"{error}\nThe function given as {self._argument} failed.",)
                raise

    def batches(self) -> list[Batch]:
        if not self._batches:
            raise ValueError(
                f"the function given as {self._argument} never ran this model; call it there, or a pipeline that "
                "holds this very model and not a copy"
            )
        return with_tokens(self._batches, self._argument)

    def _listen(self, model: nn.Module, hooks: contextlib.ExitStack) -> None:
        for name, module in model.named_modules():
            if getattr(type(module), "is_cache_enabled", None) and module.is_cache_enabled:
                raise ValueError("this model reuses the results of earlier steps; call its disable_cache() first")
            if isinstance(module, torch.jit.ScriptModule):
                continue

            def before(module: nn.Module, args: Any, kwargs: Any, name: str = name) -> None:
                self._enter(module, name, args, kwargs)

            def after(module: nn.Module, args: Any, output: Any) -> None:
                self._leave(output)

            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
            hooks.enter_context(module.register_forward_hook(after, always_call=True))
            if hasattr(type(module), "generate") and hasattr(module, "generation_config"):
                hooks.enter_context(shadowing(module, "generate", uncached(module.generate)))
        own_forward = model.forward

        # Calling forward itself, as sentence-transformers does, runs no hook.
        @functools.wraps(own_forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            try:
                self._enter(model, "", args, kwargs)
                return own_forward(*args, **kwargs)
            finally:
                self._leave(None)

        hooks.enter_context(shadowing(model, "forward", forward))

    def _enter(self, module: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        # Every position counts, not only the last.
        kwargs = {key: value for key, value in kwargs.items() if key != "logits_to_keep"}
        if not (is_stateful := has_state((args, kwargs))) and kwargs.get("use_cache"):
            kwargs["use_cache"] = False
        beams = 1
        if self._encoded and (whole := with_encoder_inputs(module, kwargs, *self._encoded)):
            kwargs, beams = whole
            if self._batches[-1] is self._encoded[0]:
                self._batches.pop()
        args, kwargs = copied((args, kwargs), is_stateful)
        kind = (device_of((args, kwargs)) or torch.device("cpu")).type
        autocast = (kind, torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None
        masks = masks_in(module, (args, kwargs), list(signature_of(module).parameters))
        batch = Batch(args, kwargs, masks, f"a call that {self._argument} made", name, autocast, is_stateful)
        if self._last and self._batches and (length := continues(batch, self._last)):
            self._prompt_length = self._prompt_length or length
            masks += generated_padding(module, batch, self._prompt_length)
            self._batches.pop()
        else:
            self._prompt_length = None
        self._last = batch
        self._batches.append(first_beams(batch, beams))
        if len(self._batches) > MOST_BATCHES:
            raise ValueError(f"the model was called more than {MOST_BATCHES} times; a few hundred are plenty")

    def _leave(self, output: Any) -> None:
        self._depth -= 1
        if not self._depth and self._batches and "encoder" in self._batches[-1].part and (found := tensors_in(output)):
            self._encoded = self._batches[-1], found[0]


def _check_takes_the_model(function: Callable[..., Any], argument: str) -> None:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise TypeError(f"a function given as {argument} takes the model alone, as in lambda model: ...") from None
    except ValueError:  # A built-in has no signature.
        pass


def check_one_output(batches: list[Batch], argument: str) -> None:
    """An error cannot be followed from one call to another, be it through a cache or the code between two parts."""
    if any(batch.has_state and any(map(is_cache, flatten(batch[:2])[0])) for batch in batches):
        raise ValueError(
            f"the function given as {argument} passes a key-value cache, which would hide the error of earlier tokens; "
            "call generate with token ids, or the model on whole sequences"
        )
    if len(parts := list(dict.fromkeys(batch.part or "the model" for batch in batches))) > 1:
        raise ValueError(
            f"the function given as {argument} calls {parts[0]} and {parts[1]} separately, so there is no one output "
            "to measure; pass one part as the model, or give batches of the whole model's inputs"
        )
