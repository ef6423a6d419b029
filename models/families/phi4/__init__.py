"""Phi-4-multimodal, in transformers' layout and in the official repository's."""
