"""What torch.compile makes of a dry run's ops. `rewrite.py` holds the pass."""
