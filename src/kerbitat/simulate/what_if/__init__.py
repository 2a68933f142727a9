"""The what-ifs."""
