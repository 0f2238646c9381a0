"""The executable specification: formats, scales, elements and packing in plain torch."""
