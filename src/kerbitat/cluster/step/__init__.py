"""The time, memory and schedule of one training step, for many layouts at once."""
