"""A task's answer keys as rules for the engine, and its tokens as an answer."""
