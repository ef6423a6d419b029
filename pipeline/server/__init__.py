"""The back end for an OpenAI-compatible server. Nothing here imports torch or transformers."""
