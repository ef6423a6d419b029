"""The CPU stage for a server: reads each item, and makes the files that are sent for it."""

import time

import msgpack
import numpy as np

from mmbatch.models.errors import cause_of
from mmbatch.models.inputs.layout import ItemLayout
from mmbatch.models.inputs.processed import Processed
from mmbatch.pipeline.media.content import Content, check_unchanged
from mmbatch.pipeline.media.isolated import DECODER
from mmbatch.pipeline.protocol import SHIPMENT_BYTES, Parcel, Prepared, Setup
from mmbatch.pipeline.request import Answer, Item, Request
from mmbatch.pipeline.server import media
from mmbatch.pipeline.server.media import Upload

NO_LAYOUT = ItemLayout((), ())  # only the server knows an item's tokens


def uploads_in(processed: Processed) -> list[Upload]:
    return [Upload(*record) for record in msgpack.unpackb(processed.arrays["uploads"].tobytes())]


class ServerPreparer:
    """A handoff is the request itself. Its items travel beside it, each once."""

    def __init__(self, setup: Setup) -> None:
        assert setup.server
        self._setup = setup
        self._server = setup.server

    def expect_media(self) -> None:
        DECODER.start()

    def prepare(self, parcel: Parcel) -> Prepared:
        started = time.perf_counter()
        prepared = Prepared(keys=parcel.keys)
        unread = dict(parcel.contents)
        causes: dict[Item, str] = {}
        shipped_bytes = 0
        for request in parcel.requests:
            items = [item for item in request.distinct_items() if item in unread]
            if items and shipped_bytes > SHIPMENT_BYTES:
                prepared.deferred.append(request.hash)
                continue
            for item in items:
                try:
                    prepared.shipped[item] = self._process(item, unread.pop(item))
                    shipped_bytes += prepared.shipped[item].size
                except Exception as error:  # encoders raise all kinds of errors
                    causes[item] = cause_of(error)
            failure = _failure(request, causes)
            if failure:
                prepared.failures[request.hash] = failure
            else:
                prepared.handoffs[request.hash] = request.to_bytes()
        prepared.decoded = list(prepared.shipped)
        prepared.seconds = time.perf_counter() - started
        return prepared

    def close(self) -> None:
        """The decoder's process is kept for the next run."""

    def _process(self, item: Item, content: Content) -> Processed:
        try:
            uploads = self._uploads(item, content)
        finally:
            check_unchanged(content, item.digest, self._setup.limits)
        packed = np.frombuffer(msgpack.packb(uploads), np.uint8)
        return Processed(item.modality, NO_LAYOUT, {"uploads": packed})

    def _uploads(self, item: Item, content: Content) -> list[Upload]:
        decoding = self._setup.decoding_for_any_model(item)
        if item.modality == "image":
            return [media.image_upload(content, decoding)]
        if item.modality == "audio":
            return media.audio_uploads(content, decoding, in_windows=self._server.transcribes)
        if self._server.settings.video == "frames":
            return media.frame_uploads(content, decoding)
        return [media.video_upload(content, decoding)]


def _failure(request: Request, causes: dict[Item, str]) -> Answer | None:
    for item, column in request.media():
        if item in causes:
            page = f"page {item.view.page + 1}: " if item.view and item.view.page else ""
            return Answer.failed("decode", page + causes[item], column)
    return None
