# Answers a file that was written for OpenAI's Batch API.
#   mmbatch export answers/ --to results.jsonl --format openai
input: requests.jsonl
output: answers/
model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
