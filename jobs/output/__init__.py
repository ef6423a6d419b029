"""The output folder: its parts, its lock, and which answer belongs to which row."""
