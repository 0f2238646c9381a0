"""What every backend builds on: the record of the hardware, casts, and the check for NaN."""
