"""Opens an input of any form as a stream of Arrow batches."""
