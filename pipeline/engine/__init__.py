"""Continuous batching over a paged KV cache, with prefix reuse and chunked prefill."""
