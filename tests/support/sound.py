"""Sound files with several channels or tracks, and the tags that they carry."""

import io

import av
import numpy as np

RATE = 16_000


def encoded(container, codec, *tracks, rate=48_000, **options):
    """Each track is samples of [time], or of [time, 2]. The first is the default track."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container, options=options) as output:
        layouts = ["mono" if samples.ndim == 1 else "stereo" for samples in tracks]
        streams = [output.add_stream(codec, rate=rate, layout=layout) for layout in layouts]
        streams[0].disposition = av.stream.Disposition.default
        for stream, layout, samples in zip(streams, layouts, tracks, strict=True):
            if len(samples):
                interleaved = samples.astype(np.float32).reshape(1, -1)
                frame = av.AudioFrame.from_ndarray(interleaved, format="flt", layout=layout)
                frame.sample_rate, frame.pts = RATE, 0
                output.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


def noise_bytes(count, seed=0):
    return np.random.default_rng(seed).bytes(count)


def id3_tag(body):
    size = bytes(len(body) >> shift & 0x7F for shift in (21, 14, 7, 0))
    return b"ID3\3\0\0" + size + body


def ape_tag(body):
    def edge(flags):
        fields = (2000, len(body) + 32, 1, flags, 0, 0)
        return b"APETAGEX" + b"".join(field.to_bytes(4, "little") for field in fields)

    return edge(0xA000_0000) + body + edge(0x8000_0000)
