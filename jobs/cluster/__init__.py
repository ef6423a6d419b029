"""Runs the stages on Dask: on a local cluster of our own, or on one that is already running."""
