"""The back end on transformers' `generate`, for models that the engine does not serve."""
