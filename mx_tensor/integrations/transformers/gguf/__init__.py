"""Whole models as GGUF files, for llama.cpp. Only this package imports gguf."""
