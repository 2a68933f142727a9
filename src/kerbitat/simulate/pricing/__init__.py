"""A work graph on the target GPUs: what each node costs there, and the schedule that the engine plays."""
