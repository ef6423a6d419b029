"""Ten minutes of speech: the script that writes the workload, and its peer."""
