"""The generic family: transformers' own layers, on the engine's packed batch and paged KV cache."""
