"""What happens to a row: its media, the store, the engine, and the stages up to its answer."""
