# For a data frame with a column `image`, so it has no input and no output.
#   frame = mmbatch.map(frame, "frame.yaml")
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
prompt: "{image}Does this image contain a person?"
choices: [yes, no]
processor:
  do_image_splitting: false
