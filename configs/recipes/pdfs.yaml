# The text of each PDF in a folder, page by page.
#   mmbatch export pages/ --to texts/ --format text
input: pdfs/
output: pages/
model: ibm-granite/granite-docling-258M
prompt: "{document}Convert this page to docling."
each: page
max_tokens: 4096
loops: retry
