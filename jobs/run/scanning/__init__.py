"""The scan as the driver leads it: it cuts the input into splits, and workers read them."""
