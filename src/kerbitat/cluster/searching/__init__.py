"""The search for a job's best layouts. It builds them in three parts:

split       the degrees and the micro-batch, which the rules may reject (`splits.py`)
options     overlap, ZeRO and recomputation, which go with any split (`space.py`)
placement   the order of the axes, which changes the time but not the memory (`space.py`)

`fitting.py` finds those that fit, and `ranking.py` times the most promising of them.
"""
