# Subtitles beside each recording or film.
#   mmbatch export transcripts/ --to recordings/ --format srt
input: recordings/
output: transcripts/
model: openai/whisper-small
prompt: "{audio}"
loops: retry
audio:
  timestamps: true
