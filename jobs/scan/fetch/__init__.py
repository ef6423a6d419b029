"""Fetches the URLs in cells."""
