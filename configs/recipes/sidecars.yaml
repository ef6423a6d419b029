# A caption beside each photo, as tools for training read it.
#   mmbatch export captions/ --to photos/ --format sidecars
input: photos/
output: captions/
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
prompt: "{image}Describe this image in one sentence."
max_tokens: 128
loops: retry  # a caption that repeats itself is begun again
processor:
  do_image_splitting: false  # one tile a photo, not up to 17
