"""What the files of a model and of an adapter hold. None of this imports torch."""
