# For cron: each run answers only the rows that are new or changed, and tries failed ones again.
input: uploads/  # Parquet, CSV or JSON Lines files, such as day=2026-01-31/part-0.parquet
output: descriptions/
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
prompt: "{image}Describe this image in one sentence."
max_tokens: 48
store_size: 50GB
allow_failed: 0.001
commit_seconds: 120
