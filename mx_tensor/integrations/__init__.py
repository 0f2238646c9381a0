"""Glue for transformers and PEFT. Only these modules import transformers, and not at `import mx_tensor`."""
