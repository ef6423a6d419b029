from mmbatch.jobs.cli import main

main()
