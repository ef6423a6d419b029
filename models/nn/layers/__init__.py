"""The parts of a decoder's layer: what mixes its tokens, and its MLP."""
