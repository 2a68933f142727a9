"""The time, memory and schedule of one training step, for many layouts at once.

    layouts ─► Candidates ─┬─► memory_of
                           └─► Workload ─► timing_of ◄─ the fitted constants

Shapes are written with these axes:

    N            layouts
    shards       distinct ways in which those layouts cut a layer
    slots        places in the list of the model's layers: the embedding's, those of each kind of block, the head's
    sections     embedding, each kind of block, head
    stage kinds  the first stage of a pipeline, the fullest one between, and the last
    ways         to recompute: none, attention, full
    directions   forward, backward
"""
