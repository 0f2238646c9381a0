"""Replaying the decoding steps of transformers' own `generate` as CUDA graphs."""
