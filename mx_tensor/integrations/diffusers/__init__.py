"""diffusers' models and pipelines. Only this package imports diffusers, and only in `quantizer` and `rewriting`."""
