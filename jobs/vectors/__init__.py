"""What is done with the output of `mmbatch encode --embeddings`: search, and duplicates."""
