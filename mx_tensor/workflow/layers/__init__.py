"""Finding a model's layers, and what is special about some of them."""
