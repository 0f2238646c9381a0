"""Every private or moving name of transformers that we use. A test checks each.

Names are fetched on first use. Fetching one can import transformers' models, which sets up our integration, which
imports this module: so it has to be whole by then.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from packaging.version import Version

from ..methods import wrapped

LOWEST_VERSION = "5.17"
HOMES = {
    "ALL_ATTENTION_FUNCTIONS": "modeling_utils",
    "ALL_EXPERTS_FUNCTIONS": "integrations.moe",
    "batched_mm_experts_forward": "integrations.moe",
    "grouped_mm_experts_forward": "integrations.moe",
    "AttentionInterface": "modeling_utils",
    "CacheLayerMixin": "cache_utils",
    "DynamicLayer": "cache_utils",
    "DynamicSlidingWindowLayer": "cache_utils",
    "LinearAttentionCacheLayerMixin": "cache_utils",
    "GenerationMixin": "generation",
    "get_model_conversion_mapping": "conversion_mapping",
    "ConversionOps": "core_model_loading",
    "WeightConverter": "core_model_loading",
    "WeightRenaming": "core_model_loading",
    "rename_source_key": "core_model_loading",
    "revert_weight_conversion": "core_model_loading",
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES": "models.auto.modeling_auto",
    "CausalLMOutputWithPast": "modeling_outputs",
    "PreTrainedModel": "modeling_utils",
    "Conv1D": "pytorch_utils",
    "HfQuantizer": "quantizers",
    "AUTO_QUANTIZATION_CONFIG_MAPPING": "quantizers.auto",
    "register_quantizer": "quantizers",
    "DEFAULT_CALLBACKS": "trainer",
    "Trainer": "trainer",
    "QuantizationConfigMixin": "utils.quantization_config",
}
WRAPPED = {
    "load": ("PreTrainedModel", "_load_pretrained_model", "model", "state_dict", "checkpoint_files", "load_config"),
    "finish": ("PreTrainedModel", "_finalize_model_loading", "model", "load_config", "loading_info"),
    "save": ("PreTrainedModel", "save_pretrained", "self", "save_directory"),
    "footprint": ("PreTrainedModel", "get_memory_footprint", "self", "return_buffers"),
    "dequantize": ("PreTrainedModel", "dequantize", "self", "dtype"),
    "describe": ("Conv1D", "__repr__", "self"),
    "attention": ("AttentionInterface", "get_interface", "self", "attn_implementation", "default"),
    "generate": ("GenerationMixin", "generate", "self"),
    "sample": (
        *("GenerationMixin", "_sample", "self", "input_ids", "logits_processor", "stopping_criteria"),
        *("generation_config", "synced_gpus"),
    ),
    "resume": ("Trainer", "_load_from_checkpoint", "self", "resume_from_checkpoint", "model"),
    "load_best": ("Trainer", "_load_best_model", "self"),
}
"""The methods that we wrap, each with its class and its first parameters."""
CONVERSIONS = "_weight_conversions"
"""A model's attribute: what loading did to the checkpoint's tensors, for save_pretrained to undo."""
COMPUTING_METHODS = ("forward", "_apply_gate", "_norm")
COMPUTING_FUNCTIONS = (
    *("apply_rotary_pos_emb", "_apply_rotary_emb", "rotate_half", "repeat_kv", "eager_attention_forward"),
    *("create_causal_mask", "create_sliding_window_causal_mask"),
)
"""Of a model's classes and of its file: those that a decoding step runs, where they exist."""
SDPA_ATTENTION, GPT_OSS_ATTENTION = (
    "transformers.integrations.sdpa_attention",
    "transformers.models.gpt_oss.modeling_gpt_oss",
)
"""The homes of two functions of attention."""
_FLASH_ATTENTION = ("flash_attention_", "kernels-community/flash-attn", "kernels-community/vllm-flash-attn")

if Version(transformers.__version__).release < Version(LOWEST_VERSION).release:
    raise ImportError(
        f"mx_tensor needs transformers {LOWEST_VERSION} or later, and this is {transformers.__version__}; "
        "pip install --upgrade transformers"
    )


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"transformers.{HOMES[name]}"), name)
    except (ImportError, AttributeError) as error:
        raise _moved(f"{HOMES[name]}.{name}", error) from error


def _moved(name: str, cause: object) -> ImportError:
    return ImportError(
        f"mx_tensor needs {name}, which transformers {transformers.__version__} does not give ({cause}); "
        "upgrade mx_tensor, or install an earlier transformers"
    )


def wrap_methods(**wrappers: Callable[..., Any]) -> None:
    """Each wrapper gets the original and then its arguments. If any of the methods has changed, none is wrapped."""
    methods = []
    for key, wrapper in wrappers.items():
        class_name, name, *parameters = WRAPPED[key]
        owner = __getattr__(class_name)
        original = getattr(owner, name, None)
        found = list(inspect.signature(original).parameters) if original else []
        if found[: len(parameters)] != parameters:
            raise _moved(f"{class_name}.{name}({', '.join(parameters)})", f"its parameters are {found}")
        method = wrapped(original, wrapper)
        methods.append((owner, name, method if parameters[0] == "self" else staticmethod(method)))
    for owner, name, method in methods:
        setattr(owner, name, method)


def config_from_json(config_class: Any, fields: dict[str, Any]) -> Any:
    # transformers writes an infinity as an object, which from_dict does not take.
    return config_class.from_dict(config_class._decode_special_floats(fields))


def declared_ties(model: Any) -> dict[str, str]:
    return model.all_tied_weights_keys


def saves_only_adapters(model: Any) -> bool:
    return model._hf_peft_config_loaded


def names_not_saved(model: Any) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def optional_patterns(model: Any) -> Any:
    """Regular expressions for the names that a checkpoint may lack."""
    return model._keys_to_ignore_on_load_missing or ()


def writes_alone(model: Any, options: dict[str, Any]) -> bool:
    """Whether save_pretrained with these options writes from this process, with no other waiting for its files."""
    is_distributed = options.get("distributed_checkpoint") or getattr(model.config, "distributed_config", None)
    return not is_distributed and model.should_save_on_this_rank(options.get("is_main_process", True))


def experts_implementation(config: Any) -> str | None:
    return config._experts_implementation


def set_experts_implementation(config: Any, name: str | None) -> None:
    # The public setter would also change the configs below this one.
    config._experts_implementation_internal = name


def cache_argument(arguments: dict[str, Any]) -> str:
    """The name under which a model gets its cache, and gives it back. transformers 5.17 has the second."""
    return "cache" if "cache" in arguments else "past_key_values"


def attends_plainly(config: Any) -> bool:
    """Whether the model's implementation of attention is one of those that compute the same."""
    name = config._attn_implementation or "eager"
    if name not in ("eager", "sdpa", "flex_attention") and not name.startswith(_FLASH_ATTENTION):
        return False
    return is_unpatched(__getattr__("ALL_ATTENTION_FUNCTIONS").get(name))


def mixes_plainly(config: Any) -> bool:
    return is_unpatched(__getattr__("ALL_EXPERTS_FUNCTIONS").get(experts_implementation(config)))


def is_unpatched(function: Any) -> bool:
    """Whether it, and all that it wraps, come from the libraries. functools.wraps would make `__module__` say so."""
    if function is None:
        return True
    function = function.func if isinstance(function, functools.partial) else function
    home = function.__globals__.get("__name__", "") if inspect.isfunction(function) else type(function).__module__
    is_theirs = home.partition(".")[0] in ("torch", "transformers", "kernels", "peft", "mx_tensor")
    return is_theirs and is_unpatched(getattr(function, "__wrapped__", None))


def is_hub_kernel(module: Any, forward: Any) -> bool:
    """Whether `forward` is a faster form of a norm or an activation. from_pretrained in 5.27 fetches those unasked."""
    is_marked = "_kernel_repo" in vars(module) and module.kernel_layer_name in ("RMSNorm", "SiLU", "GeluTanh")
    # The mark stays if something else replaces the method later.
    return is_marked and inspect.ismethod(forward) and forward.__qualname__.endswith(".forward")


def is_idle_hook(hook: Any) -> bool:
    """transformers leaves these on a model, and they change no value."""
    return getattr(hook, "__name__", None) in ("output_capturing_hook", "make_inputs_require_grads")


def grouped_mm_fallback() -> Any:
    """The custom op, which exists once the module of experts has been imported."""
    __getattr__("ALL_EXPERTS_FUNCTIONS")
    return torch.ops.transformers.grouped_mm_fallback.default
