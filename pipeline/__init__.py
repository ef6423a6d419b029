"""What happens to a row: media, keys, store, plan, and the stages up to its answer."""
