"""How weights are quantised, and what a config says of that."""
