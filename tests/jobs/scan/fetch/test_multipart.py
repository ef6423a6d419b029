"""A TIFF's pages and a clip's hash are remembered, since both take the contents."""

import msgpack
import pytest

from mmbatch.jobs.scan.digests import loaded
from mmbatch.jobs.scan.multipart import hash_frames, pages_of
from mmbatch.jobs.scan.stamps import Seen
from mmbatch.models.errors import RowError
from mmbatch.pipeline.keys import digest_of
from mmbatch.pipeline.media.pictures.frame_lists import pack_frames
from tests.support.media import picture, saved
from tests.support.nights import open_reader


def tiff(pages):
    return saved(picture(0), "TIFF", save_all=True, append_images=[picture(1)] * (pages - 1))


def scanned(scan, places, known):
    """Updates `known`, through the form in which it is stored."""
    with open_reader(retries=0) as reader:
        digests = reader.for_split(known)
        result = scan(places, digests)
    for key, seen in digests.seen.items():
        known[key] = Seen(*msgpack.unpackb(msgpack.packb(seen)))
    return result


def test_the_pages_of_a_tiff_are_known_without_its_content(site):
    known = {}
    url = site.put("a", tiff(3), ETag='"a"')
    assert scanned(pages_of, url, known) == [0, 1, 2]
    site.bodies_sent = 0
    for site.fault in (503, None):
        assert scanned(pages_of, url, known) == [0, 1, 2]
    assert site.bodies_sent == 0
    site.put("a", tiff(2), ETag='"b"')
    assert scanned(pages_of, url, known) == [0, 1]


def test_the_hash_of_a_clip_is_known_without_its_frames(site):
    known = {}
    urls = site.put_many(3)
    digest = digest_of(pack_frames([b"0", b"1", b"2"]))
    assert scanned(hash_frames, urls, known)[0] == digest
    site.bodies_sent = 0
    for site.fault in (503, None):
        assert scanned(hash_frames, urls, known)[0] == digest
    assert site.bodies_sent == 0
    site.put("2", b"new", ETag='"new"')
    assert scanned(hash_frames, urls, known)[0] == digest_of(pack_frames([b"0", b"1", b"new"]))


def test_a_clips_content_is_what_was_hashed(tmp_path):
    file = tmp_path / "a"
    file.write_bytes(b"first")
    packed = pack_frames([b"first", b"first"])
    assert scanned(hash_frames, [file, b"first"], {}) == (digest_of(packed), packed)
    digest, content = scanned(hash_frames, [file, file], {})
    assert (digest, loaded(content)) == (digest_of(packed), packed)
    file.write_bytes(b"other")
    with pytest.raises(RowError, match="changed"):
        loaded(content)
