import itertools
import random

from mmbatch.models.inputs.message import Message
from mmbatch.pipeline.keys import digest_of, hash_fields
from mmbatch.pipeline.request import HashedItem, Item, Request
from mmbatch.pipeline.stages import ordering
from mmbatch.pipeline.stages.ordering import RequestQueue


def queued(prompts):
    """A queue of shuffled prompts, whose parts are text or an image's bytes."""
    queue = RequestQueue()
    for parts in random.Random(0).sample(prompts, len(prompts)):
        sources = {digest_of(part): part for part in parts if isinstance(part, bytes)}
        content = [
            p if isinstance(p, str) else HashedItem(Item("image", digest_of(p)), "c") for p in parts
        ]
        queue.add(Request(hash_fields(*parts), b"", [Message("user", content)]), sources)
    queue.seal()
    return queue


def parcels(queue, most_items):
    return list(iter(lambda: queue.next_parcel(most_items), []))


def test_parcels_end_where_a_new_item_begins():
    queue = queued([[b"%d" % image, f"question {n}"] for image in range(9) for n in range(7)])
    found = parcels(queue, 2)
    assert [len(parcel) for parcel in found] == [14, 14, 14, 14, 7]
    assert [len({r.media()[0].item for r in parcel}) for parcel in found] == [2, 2, 2, 2, 1]


def test_a_parcel_with_enough_requests_still_keeps_an_items_rows_together():
    texts = queued([[f"question {n}"] for n in range(9)])
    assert len(texts.next_parcel(8, enough_requests=4)) == 4
    photos = queued([[b"%d" % image, f"question {n}"] for image in range(9) for n in range(3)])
    assert len(photos.next_parcel(8, enough_requests=4)) == 6


def test_texts_that_begin_alike_are_neighbours():
    documents = [f"Read this document, and answer. Number {n}. " + "words " * 60 for n in range(8)]
    queue = queued([[f"{document} Question {n}?"] for document in documents for n in range(5)])
    order = [
        request.messages[0].parts[0][:50] for parcel in parcels(queue, 1) for request in parcel
    ]
    assert len(list(itertools.groupby(order))) == 8


def test_duplicates_are_kept_once_and_large_sources_whole(monkeypatch):
    monkeypatch.setattr(ordering, "PIECE_BYTES", 7)
    monkeypatch.setattr(ordering, "REMEMBERED_CONTENTS", 1)
    content = bytes(range(100))
    queue = queued([[content, "a"], [content, "a"], *([content, b"%d" % n] for n in range(3))])
    assert (len(queue.next_parcel(8)), queue.content_count) == (4, 4)
    assert queue.content(digest_of(content)) == content
