"""Kernels that make one pass over a tensor: quantize, dequantize, the activation cast and the check for NaN."""
