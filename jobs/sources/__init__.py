"""Opens an input from any source as a stream of Arrow batches."""
