# One caption for each photo. The input needs an `image` column: bytes, paths or URLs.
input: photos.parquet
output: captions/
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
prompt: "{image}Describe this image in detail."
max_tokens: 64
processor:
  do_image_splitting: false  # one tile a photo, not up to 17
