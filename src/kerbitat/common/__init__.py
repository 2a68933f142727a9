"""What training and serving jobs share: checking a table's keys, wording an error, and whole-number arithmetic."""
