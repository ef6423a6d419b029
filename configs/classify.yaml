# One class for each photo in a folder, with the probabilities in `response_scores`.
# With a table that has the right answers in a column, `label: COLUMN` gives the accuracy.
input: photos/
output: classes/
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
prompt: "{image}What is the main subject: a person, an animal, a vehicle, food or a room?"
choices: [person, animal, vehicle, food, room]
processor:
  do_image_splitting: false
