"""The stages that a request passes: order, look up, prepare, encode, generate."""
