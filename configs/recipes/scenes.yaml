# A description of each scene of each film. It needs the extra `scenes`.
#   mmbatch export scenes/ --to scenes.csv
input: films/
output: scenes/
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
prompt: "{video}Describe this scene in one sentence."
each: scene
max_tokens: 96
video:
  frames: 4  # of each scene
