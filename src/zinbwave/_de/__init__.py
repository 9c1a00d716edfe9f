"""Differential expression: from an experiment and its comparisons to tables. Start at `run.py`."""
