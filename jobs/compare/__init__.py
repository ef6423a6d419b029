"""`mmbatch report A B`: where outputs differ, and what each has cost."""
