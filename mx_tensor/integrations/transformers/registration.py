"""All that we add to transformers' models and registries."""

from collections.abc import Callable

from torch import nn

from ...checkpoint.layouts import native
from ...tensor.table import implements
from ...workflow.originals import LISTENERS
from ...workflow.printing import formats_of
from .. import methods
from . import experts, internals, loading, quantizer, saving


def set_up(_: object = None) -> None:
    """Entry points call it too: it does nothing if it has been done, and raises again if it has failed."""
    if "transformers" in LISTENERS:
        return
    implements(internals.grouped_mm_fallback())(experts.grouped_mm_fallback)
    internals.ALL_EXPERTS_FUNCTIONS.register(experts.NAME, experts.experts_forward)
    internals.wrap_methods(
        load=loading.load,
        finish=loading.finish,
        save=saving.save_pretrained,
        footprint=methods.get_memory_footprint,
        dequantize=methods.dequantize,
        describe=_describe,
    )
    # In place of the stand-in, for which register_quantization_config would refuse it.
    internals.AUTO_QUANTIZATION_CONFIG_MAPPING[native.NAME] = quantizer.MXQuantizationConfig
    internals.register_quantizer(native.NAME)(quantizer.MXQuantizer)
    LISTENERS["transformers"] = _after_weights_change


def _describe(original: Callable[[nn.Module], str], layer: nn.Module) -> str:
    """A Conv1D prints itself without its `extra_repr`."""
    formats = formats_of(layer)
    return f"{original(layer).removesuffix(')')}, {formats})" if formats else original(layer)


def _after_weights_change(model: nn.Module) -> None:
    quantizer.update_quantizers(model)
    experts.update_implementations(model)
