"""A transformer's layers as the ops that one GPU runs to train it. `whole_model.py` is the way in."""
