"""What lies between the matmuls of a decoding step. Each kernel rounds where the torch ops that it stands for do."""
