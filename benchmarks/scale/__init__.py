"""Costs and safety as the input grows. It sees mmbatch only from outside, as a command."""
