# Transcripts of recordings of any length, or of videos' sound tracks.
input: recordings.parquet
output: transcripts/
model: openai/whisper-small
prompt: "{audio}"
audio:
  language: en  # without it, each recording's language is detected
