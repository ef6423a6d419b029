"""Kernels in C, compiled for this processor on first use. Each has a portable twin."""
