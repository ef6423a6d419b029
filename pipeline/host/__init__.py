"""The cores and the memory that this process may use. It needs neither torch nor Dask."""
