"""Counts in memory, on disk or in Dask, and how to walk them."""
