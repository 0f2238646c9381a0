"""Options of FSDP2. Plain sharding needs none of this: see tensor/ops/sharding.py and training/parallel.py."""
