"""Glue for transformers. Only these modules import it, and `import mx_tensor` imports only `lazy`."""
