"""Finds a clip's cuts with PySceneDetect, in frames that are decoded as for a model."""

from collections import deque
from collections.abc import Iterator

import cv2
import numpy as np
from scenedetect import AdaptiveDetector, FrameTimecode

from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.media.pictures.frames import glimpse
from mmbatch.pipeline.media.pictures.video import every_frame
from mmbatch.pipeline.media.pictures.video_index import index_clip
from mmbatch.pipeline.settings import Limits

SIZE = (256, 144)  # about what the library's own command compares
SHORTEST_SCENE = 0.5  # seconds; a flash is no scene
FRAMES_A_REPORT = 256


def find_scenes(content: Content, limits: Limits) -> Iterator[list[tuple[float, float]]]:
    cv2.setNumThreads(1)
    clip = index_clip(content, limits)
    detector = AdaptiveDetector(min_scene_len=0)
    recent: deque[float] = deque(maxlen=detector.event_buffer_length + 1)  # it tells a cut late
    start = 0.0
    for number, (seconds, frame) in enumerate(every_frame(clip, limits)):
        recent.append(seconds)
        bgr = np.ascontiguousarray(glimpse(frame, SIZE)[..., ::-1])
        # It is given frame numbers, since a clip's rate may vary.
        for cut in detector.process_frame(FrameTimecode(number, fps=1.0), bgr):
            end = recent[cut.frame_num - number - 1]
            if end - start >= SHORTEST_SCENE:
                yield [(start, end)]
                start = end
        if number % FRAMES_A_REPORT == 0:
            yield []
    yield [(start, float(clip.whole.duration))]
