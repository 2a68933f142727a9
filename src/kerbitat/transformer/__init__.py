"""What a transformer is, whatever is done with it.

description.py   its shape
projections.py   the weight matrices that follow from that
model_types.py   the shape that a Hugging Face config means
reading.py       a job's [model] table, which gives the shape or a config
"""
