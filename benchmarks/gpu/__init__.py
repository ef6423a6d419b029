"""`make bench-gpu`: whole runs on one GPU, on random weights of real shapes. No network."""
