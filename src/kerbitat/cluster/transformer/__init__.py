"""A transformer: its description, and its layers as the ops that one GPU runs.

`description.py` and `hf_config.py` say what the model is, and know nothing of training. `whole_model.py` is the way
into the rest, which builds the layers' forward and backward passes.
"""
