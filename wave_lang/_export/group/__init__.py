"""Fuses the primitives that no library kernel has taken. `partition.py` chooses the groups."""
