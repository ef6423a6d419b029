"""What the decoder's process can be asked about a whole file. Each library loads on first use."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from mmbatch.pipeline.media.content import Content, open_content
from mmbatch.pipeline.media.sniff import modality_of_start
from mmbatch.pipeline.settings import Limits


class Search(NamedTuple):
    """With what each finds. Times are in seconds.

    `pages`: the number of a PDF's pages, or 0 for an image. `video length`, `audio length`: that
    time. `scenes`, `speech`: a start and an end for each.
    """

    what: Literal["pages", "video length", "audio length", "scenes", "speech"]
    track: int | str | None = None
    pause: float = 0.0  # that ends a run of speech


def findings(search: Search, content: Content, limits: Limits) -> Iterator[list[Any]]:
    """Some at a time. A long search also yields none now and then, to show that it goes on."""
    if search.what == "pages":
        yield [_page_count(content)]
    elif search.what == "video length":
        from mmbatch.pipeline.media.pictures.video_index import index_clip

        yield [float(index_clip(content, limits).whole.duration)]
    elif search.what == "audio length":
        from mmbatch.models.inputs.processed import AUDIO_RATE
        from mmbatch.pipeline.media.sound.audio import stream_audio

        pieces = stream_audio(content, limits, track=search.track, keeps_time=True)
        yield [sum(map(len, pieces)) / AUDIO_RATE]
    elif search.what == "scenes":
        from mmbatch.pipeline.media.excerpts.scenes import find_scenes

        yield from find_scenes(content, limits)
    else:
        from mmbatch.pipeline.media.excerpts.speech import find_speech

        yield from find_speech(content, limits, search.track, search.pause)


def _page_count(content: Content) -> int:
    with open_content(content) as stream:
        if modality_of_start(stream.read(32)) == "image":
            return 0
    from mmbatch.pipeline.media.pictures.pdf import count_pages

    return count_pages(content)
