"""What the other folders share: checking a table's keys, wording an error, and whole-number arithmetic."""
