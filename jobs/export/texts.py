"""The content of a file that is exported for one media file: its text, or its subtitles."""

import html
from collections.abc import Iterator
from typing import Any, NamedTuple

from mmbatch.jobs.export.answers import Chosen
from mmbatch.jobs.export.doctags import without_doctags
from mmbatch.jobs.output.row_columns import RowColumns, place_of

Rows = list[dict[str, Any]]


class _Cue(NamedTuple):
    start: float
    end: float
    text: str


def joined_text(rows: Rows, chosen: Chosen, columns: RowColumns) -> str:
    """An excerpt that failed leaves a mark, so that the text does not pass for whole."""
    texts = []
    for row in rows:
        excerpt = columns.excerpt_in(row)
        if row[chosen.error_name] and excerpt:
            texts.append(f"[{place_of(excerpt)} is missing: {row[chosen.error_name]}]")
        else:
            texts.append(without_doctags(chosen.text_in(row)))
    return "\n\n".join(filter(None, texts))


def srt_text(rows: Rows, chosen: Chosen) -> str:
    blocks = []
    for number, cue in enumerate(_cues(rows, chosen), 1):
        text = cue.text.replace("-->", "\u2192")  # the format has no escapes
        blocks.append(f"{number}\n{_clock(cue.start, ',')} --> {_clock(cue.end, ',')}\n{text}\n\n")
    return "".join(blocks)


def vtt_text(rows: Rows, chosen: Chosen) -> str:
    blocks = ["WEBVTT\n\n"]
    for cue in _cues(rows, chosen):
        text = html.escape(cue.text, quote=False)
        blocks.append(f"{_clock(cue.start, '.')} --> {_clock(cue.end, '.')}\n{text}\n\n")
    return "".join(blocks)


def segments_column(chosen: Chosen) -> str | None:
    name = f"{chosen.task.value}_segments"
    return name if chosen.task.timestamps and chosen.name in (chosen.task.value, name) else None


def _cues(rows: Rows, chosen: Chosen) -> Iterator[_Cue]:
    """Whisper's segments, or else each stretch with its answer. An empty line would end a cue."""
    segments = segments_column(chosen)
    for row in rows:
        if not chosen.is_answered(row):
            continue
        if segments:
            cues = [_Cue(**segment) for segment in row[segments]]
        else:
            cues = [_Cue(row["start"], row["end"], chosen.text_in(row))]
        for cue in cues:
            text = "\n".join(filter(None, map(str.strip, cue.text.splitlines())))
            if text:
                yield cue._replace(text=text)


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    whole, rest = divmod(milliseconds, 1000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{whole:02}{point}{rest:03}"
