"""Decodes recordings and sound tracks."""
