# Many questions about the same photos, in any order. With the image before the question,
# the system prompt is computed once, and each photo once.
input: questions.parquet
output: answers/
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
system: You check photos for a photo library. Answer with a single word, yes or no.
prompt: "{image}{question}"
max_tokens: 4
allow_failed: 0.01
processor:
  size: {longest_edge: 1024}  # up to five tiles a photo
