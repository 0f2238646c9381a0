"""safetensors files and the folders that hold them. Nothing here knows of MX."""
