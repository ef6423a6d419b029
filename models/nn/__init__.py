"""The layers that families are built from, and the weights that fill them."""
