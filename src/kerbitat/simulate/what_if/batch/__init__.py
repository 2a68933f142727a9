"""Another batch size. `rewrite.py` holds the pass."""
