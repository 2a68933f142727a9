"""A step as a graph of work: made from a profile, changed by what-ifs, and read for its time and memory."""
