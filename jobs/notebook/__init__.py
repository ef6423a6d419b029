"""What Python callers get: `map`, `read`, and a report that prints as its summary."""
