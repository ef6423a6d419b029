"""The job: its keys, and how they are read from a file, a dict and flags."""
