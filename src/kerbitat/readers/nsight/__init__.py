"""Exports and reports of Nsight Systems and Nsight Compute."""
