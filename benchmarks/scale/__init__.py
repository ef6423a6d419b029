"""Costs and safety as the input grows, measured from outside the `mmbatch` command."""
