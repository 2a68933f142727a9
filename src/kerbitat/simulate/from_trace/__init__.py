"""From a recorded step to its work graph."""
