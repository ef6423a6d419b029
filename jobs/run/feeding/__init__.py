"""Keeps the replicas supplied with requests."""
