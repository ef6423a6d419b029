"""What a user runs: a job, its input and output, the driver and its cluster, and the commands."""
