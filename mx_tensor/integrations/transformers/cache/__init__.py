"""`MXCache`, its layers, and how a model's attention comes to read them packed."""
