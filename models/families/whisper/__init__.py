"""Whisper: a recording is cut into windows, and each is transcribed."""
