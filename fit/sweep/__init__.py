"""Records our own sweep: models and single operators at random sizes, on this machine's GPU."""
