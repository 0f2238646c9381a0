"""Converting a model: configs, quantize_ and its report."""
