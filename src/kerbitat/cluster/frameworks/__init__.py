"""The settings that ask a training framework for a layout, and the layouts that each framework refuses."""
