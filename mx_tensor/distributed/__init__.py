"""Options of FSDP2. Plain sharding needs none of this: see tensor/sharding.py and training/parallel.py."""
