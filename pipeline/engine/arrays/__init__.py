"""What the engine keeps of its running sequences in arrays, from one step to the next."""
