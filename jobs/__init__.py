"""What a user runs: job file, sources, output, cluster, runner, report and commands."""
