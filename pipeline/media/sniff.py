"""Tells a file's modality from its first bytes or its name."""

import mimetypes
import re

from mmbatch.models.errors import RowError
from mmbatch.pipeline.settings import Limits

MODALITIES = ("image", "video", "audio")
"""What a model may take."""
DOCUMENT = "document"
"""A model gets its pages as images."""
CELL_MODALITIES = (*MODALITIES, DOCUMENT)
PDF_START = b"%PDF"
# Not filetype or puremagic: both miss common clips and take text for images (see test_sniff.py).
SIGNATURES = {
    "image": rb"\xff\xd8\xff|\x89PNG|GIF8|BM....\0\0\0\0|II\*\0|MM\0\*|RIFF....WEBP"
    rb"|....ftyp(avif|avis|hei[cx]|mif1)|\0\0\0\x0cjP  ",
    "audio": rb"RIFF....WAVE|fLaC|OggS|ID3|\xff[\xe2\xe3\xf1-\xf3\xf9-\xfb]|FORM....AIF"
    rb"|....ftypM4[AB]|RF64....WAVE|#!AMR|caff\0\x01|\.snd\0",
    "video": rb"....(ftyp|moov|mdat|wide)|\x1a\x45\xdf\xa3|RIFF....AVI |FLV\x01|\0\0\x01\xba",
    DOCUMENT: PDF_START + rb"-\d",
}
# Python's own table, not the system's, so that every machine reads a name alike.
_TYPES = mimetypes.MimeTypes().types_map[True] | {
    **dict.fromkeys([".webp", ".avif", ".heic", ".heif", ".hif", ".jfif", ".jp2"], "image/"),
    **dict.fromkeys([".mkv", ".m4v", ".flv", ".wmv", ".mts", ".m2ts", ".ogv"], "video/"),
    **dict.fromkeys([".flac", ".m4a", ".ogg", ".oga", ".wma", ".amr", ".caf"], "audio/"),
    ".3gp": "video/",
}


def modality_of_start(content: bytes) -> str | None:
    """By the first bytes alone, of which 32 are enough."""
    for modality, signature in SIGNATURES.items():
        if re.match(signature, content, re.DOTALL):
            return modality
    return None


def modality_of_bytes(content: bytes) -> str | None:
    """Of a whole file, so that a container without a picture counts as audio."""
    modality = modality_of_start(content)
    if modality == "video" and _is_only_sound(content):
        return "audio"
    return modality


def _is_only_sound(content: bytes) -> bool:
    """WebM and MP4 begin alike with and without a picture."""
    from mmbatch.pipeline.media.container import open_container

    try:
        with open_container(content, Limits()) as container:
            return not container.streams.video
    except RowError:
        return False


def modality_of_name(name: str) -> str | None:
    """Of a path, or of a URL: by its extension, or by the type that a `data:` URL states."""
    name = name.strip()
    if name[:5].lower() == "data:":
        mime_type = name[5:20].lower()
    else:
        if re.match(r"[\w+.:-]+://", name):
            name = re.split("[?#]|::", name)[0]
        name = re.sub(r"#t=[\d.,:npt]+$", "", name)  # a stretch of the file
        extension = name[name.rfind(".") :].lower()
        mime_type = _TYPES.get(extension, "")
    if mime_type == "application/pdf":
        return DOCUMENT
    modality = mime_type.partition("/")[0]
    return modality if modality in MODALITIES else None
