"""Gated DeltaNet layers on a packed batch, with their states in slots."""
