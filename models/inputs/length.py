"""Counts a long text's tokens piece by piece, since tokenising takes 200 bytes a character."""

from collections.abc import Iterator

from tokenizers import Tokenizer

PIECE_CHARACTERS = 1 << 15
UNSETTLED_TOKENS = 64  # at a piece's end, which the text after it may change
START_TOKENS = 4  # that a piece may gain by being a text's start, as through a leading space


def least_token_counts(text: str, tokenizer: Tokenizer) -> Iterator[int]:
    """A count for each piece. Their sum is a little under the whole text's.

    A piece begins where a token of the piece before does, so both split the text alike.
    """
    start = 0
    while start < len(text):
        stop = start + PIECE_CHARACTERS
        encoding = tokenizer.encode(text[start:stop], add_special_tokens=False)
        count = len(encoding)
        if stop < len(text):
            count -= UNSETTLED_TOKENS
            if count > 0:
                settled_characters, _ = encoding.offsets[count]
                # Where the tokenizer drops nearly all of a piece, little is lost by skipping it.
                if settled_characters >= PIECE_CHARACTERS // 8:
                    stop = start + settled_characters
        yield max(0, count - START_TOKENS)
        start = stop
