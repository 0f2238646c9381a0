"""Finding a model's layers, and choosing which to convert."""
