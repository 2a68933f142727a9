"""The GPUs that users add: from a spec sheet or a calibration, and the files that keep them."""
