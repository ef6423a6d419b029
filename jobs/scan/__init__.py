"""Turns input rows into requests: fills prompts, finds and fetches media, and hashes it."""
