"""Another precision. `rewrite.py` holds the pass."""
