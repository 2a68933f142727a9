"""A transformer: its description, and its layers as the ops that one GPU runs."""
