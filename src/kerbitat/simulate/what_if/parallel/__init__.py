"""Data parallelism, added to one GPU's step. `rewrite.py` holds the pass."""
