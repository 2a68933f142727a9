"""The flags that ask a training framework for a layout."""
