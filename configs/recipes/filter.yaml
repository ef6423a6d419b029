# Captions only the photos that show a person.
#   mmbatch export people/ --to photos/ --format sidecars --column caption
input: photos/
output: people/
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
processor:
  do_image_splitting: false
tasks:
  person:
    prompt: "{image}Does this image contain a person?"
    choices: [yes, no]
  caption:
    prompt: "{image}Describe this image in one sentence."
    max_tokens: 128
    loops: retry
    when: {person: yes}
