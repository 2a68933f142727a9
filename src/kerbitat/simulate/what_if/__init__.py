"""The what-ifs. Each is a pass: it takes a work graph and the scenario, and returns a work graph.

A pass that the scenario does not ask for returns the graph that it was given.
"""
