"""Decodes media files, within limits."""
