"""Finds where a file can be cut: its pages, its length, its scenes, or its runs of speech."""
