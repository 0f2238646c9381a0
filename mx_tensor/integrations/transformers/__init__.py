"""Loading, saving, converting and running transformers models. Only this package imports transformers."""
