"""The prefix cache: who holds each KV block and recurrent state, and what idle ones contain."""
