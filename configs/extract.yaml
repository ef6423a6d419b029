# Typed columns for each photo. The two tasks share one encode and one prefill of it.
input: photos.parquet
output: facts/
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
processor:
  do_image_splitting: false
tasks:
  indoors:
    prompt: "{image}Was this photo taken indoors?"
    choices: [yes, no]
  subject:
    prompt: "{image}Give the main object's name, its colours and how many there are, as JSON."
    max_tokens: 200
    schema:  # bounded, because an answer that max_tokens cuts off is an error
      type: object
      properties:
        name: {type: string, maxLength: 24}
        colours:
          type: array
          items: {enum: [black, white, grey, red, yellow, green, blue, brown]}
          maxItems: 3
        count: {type: integer, minimum: 1, maximum: 20}
      required: [name, colours, count]
