"""torch's ONNX exporters would fail far from the cause, since our ops have no translation."""

import sys


def refuse_onnx_export() -> None:
    onnx = sys.modules.get("torch.onnx")
    if onnx is not None and onnx.is_in_onnx_export():
        raise RuntimeError(
            "MX weights and casts cannot be exported to ONNX; call mx_tensor.dequantize_(model) first, which keeps "
            "the rounded weights as plain tensors, or use torch.export, which keeps them packed"
        )
