"""The targets of `make bench`, and the measures of quality among them."""
