"""Every name of transformers that we use and that is not in its top-level API. A test checks each.

Names are fetched on first use. Fetching one can import transformers' models, which sets up our integration, which
imports this module: so it has to be whole by then.
"""

import importlib
from typing import Any

import transformers
from packaging.version import Version

LOWEST_VERSION = "5.17"
HOMES = {
    "ALL_EXPERTS_FUNCTIONS": "integrations.moe",
    "grouped_mm_experts_forward": "integrations.moe",
    "get_model_conversion_mapping": "conversion_mapping",
    "ConversionOps": "core_model_loading",
    "WeightConverter": "core_model_loading",
    "WeightRenaming": "core_model_loading",
    "rename_source_key": "core_model_loading",
    "revert_weight_conversion": "core_model_loading",
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES": "models.auto.modeling_auto",
    "PreTrainedModel": "modeling_utils",
    "HfQuantizer": "quantizers",
    "register_quantization_config": "quantizers",
    "register_quantizer": "quantizers",
    "QuantizationConfigMixin": "utils.quantization_config",
}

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
        raise ImportError(
            f"mx_tensor needs {HOMES[name]}.{name}, which transformers {transformers.__version__} does not give "
            f"({error}); upgrade mx_tensor, or install an earlier transformers"
        ) from error
