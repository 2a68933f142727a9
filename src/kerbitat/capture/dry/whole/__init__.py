"""Dry-running a whole script: how long to `watch` it, where its `steps` are, and which `stretches` make its answer."""
