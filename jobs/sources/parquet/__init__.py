"""Parquet files, alone or as the data of a table that keeps a log."""
