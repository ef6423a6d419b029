"""Where the stages run: on a Dask cluster of our own, on one that is running, or inline."""
