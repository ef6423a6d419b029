"""Makes plain text of DocTags, the markup in which granite-docling and SmolDocling write a page."""

import re

_BLOCKS = (
    "doctag|text|paragraph|title|section_header_level_[0-9]+|page_header|page_footer|page_break"
    "|caption|footnote|reference|formula|code|picture|chart|otsl|document_index|form"
    "|key_value_region|ordered_list|unordered_list|inline|checkbox_(?:un)?selected"
)
# In this order. Any other tag stays, since it may be the page's own text.
_REPLACEMENTS = {
    r"<loc_[0-9]+>": "",
    r"</list_item>\s*<list_item>": "\n- ",
    r"<list_item>": "- ",
    r"</list_item>": "\n",
    r"<checkbox_selected>": "[x] ",
    r"<checkbox_unselected>": "[ ] ",
    r"<(?:[feluxn]cel|ched|rhed|srow)>": " | ",
    r"<nl>": " |\n",
    rf"</?(?:{_BLOCKS})>": "\n\n",
    r"(?m)^ \| ": "| ",
    r"\n{3,}": "\n\n",
}


def without_doctags(answer: str) -> str:
    """Any other answer stays as it is."""
    if not answer.startswith("<doctag>"):
        return answer
    for pattern, replacement in _REPLACEMENTS.items():
        answer = re.sub(pattern, replacement, answer)
    return answer.strip()
