"""What the other folders share: checking a table's keys, wording an error, and helpers for integers and arrays."""
