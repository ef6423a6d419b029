"""The driver: checks a job, scans its input, feeds the replicas, and commits their answers."""
