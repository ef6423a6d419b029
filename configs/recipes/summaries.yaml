# Transcribes each recording, and has a text model sum the transcript up.
#   mmbatch export summaries/ --to summaries.csv
input: recordings/
output: summaries/
model: openai/whisper-small
tasks:
  transcript: "{audio}"
  summary:
    prompt: "Sum this up in one sentence:\n\n{transcript}"
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    max_tokens: 96
