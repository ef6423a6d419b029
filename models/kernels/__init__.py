"""Each operation's kernels. `candidates` lists them, and `selection` chooses for the hardware."""
