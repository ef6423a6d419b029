"""What a model takes: chat messages as tokens, and items as runs and arrays."""
