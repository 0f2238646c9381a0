"""`optimize_for_generation_`, and what it puts around transformers' `generate`."""

import functools
import weakref
from typing import Any

import transformers
from torch import nn

from ...generation_report import GenerationReport
from .. import internals
from . import survey, turns
from .calls import StandIn, why_not_before_the_prompt
from .engine import Engine
from .families import FAMILIES, decoder_of, family_of
from .joining import join_, siblings_in

# Not on the model, which is saved and copied as it always was.
ENGINES: weakref.WeakKeyDictionary[nn.Module, Engine] = weakref.WeakKeyDictionary()
_UNDECIDED = "has not got past its prompt"


def optimize_for_generation_(model: nn.Module, compile: bool) -> GenerationReport:
    # Adapters and torch.compile wrap the model that generates.
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner: Any = next((module for module in modules if isinstance(module, transformers.GenerationMixin)), None)
    if inner is None:
        raise TypeError(
            f"optimize_for_generation_ takes a transformers model that has generate, not a {type(model).__name__}; "
            "load one with AutoModelForCausalLM, or pass a pipeline's .model"
        )
    if not isinstance(compile, bool):
        raise TypeError(f"compile must be True or False, not {compile!r}")
    _wrap_generate()
    if inner not in ENGINES:
        ENGINES[inner] = Engine(GenerationReport(), compile)
    elif ENGINES[inner].compile != compile:
        ENGINES[inner] = Engine(ENGINES[inner].report, compile)
    report = ENGINES[inner].report
    report.done, report.not_done = _prepare(inner, compile)
    return report


def _prepare(model: Any, compile: bool) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if reason := survey.why_not(model):
        known = "" if family_of(model) else f" (those are {', '.join(FAMILIES)})"
        return (), (f"generate runs the ordinary way, because {reason}{known}",)
    done = ["each decoding step is one CUDA graph, captured by the first call with each batch size"]
    done += ["Inductor compiles the torch ops that remain in a step"] if compile else []
    joined = [join_(layers) for layers in siblings_in(decoder_of(model))]
    done += [f"{sum(joined)} groups of projections with one input are one matmul each"] if any(joined) else []
    apart = f"{joined.count(False)} groups of projections stay apart: they differ in format, or have adapters or ties"
    return tuple(done), () if all(joined) else (apart,)


@functools.cache
def _wrap_generate() -> None:
    internals.wrap_methods(generate=_generate, sample=_sample)


def _generate(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if (engine := ENGINES.get(model)) is None:
        return original(model, *args, **kwargs)
    engine.report.last_call = _UNDECIDED
    with turns.running():
        result = original(model, *args, **kwargs)
    if engine.report.last_call == _UNDECIDED:
        engine.note("only greedy search and sampling are captured")
    return result


def _sample(
    original: Any,
    model: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def loop(callee: Any, criteria: Any) -> Any:
        return original(callee, input_ids, logits_processor, criteria, generation_config, synced_gpus, *args, **kwargs)

    if (engine := ENGINES.get(model)) is None:
        return loop(model, stopping_criteria)
    stand_in = StandIn(model, engine, input_ids.shape[1], stopping_criteria.max_length)
    reason = why_not_before_the_prompt(generation_config, kwargs.get(internals.cache_argument(kwargs)), synced_gpus)
    if reason:
        engine.note(reason)
    # Last, since another criterion may change the tokens.
    criteria = transformers.StoppingCriteriaList([*stopping_criteria, stand_in.look_ahead])
    try:
        with turns.running():
            return loop(model if reason else stand_in, criteria)
    finally:
        stand_in.close()
