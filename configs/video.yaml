# Questions about clips. Each clip is decoded and encoded once, however many rows name it.
input: clips.parquet
output: answers/
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
prompt: "{video}{question}"
max_tokens: 32
video:
  frames: 8  # or fps: 1, with max_frames
