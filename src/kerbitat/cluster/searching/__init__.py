"""The search for a job's best layouts."""
