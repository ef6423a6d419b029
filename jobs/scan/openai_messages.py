"""Reads a cell of chat messages in OpenAI's form, and in the forms that grew from it."""

import json
from typing import Any

from pydantic import ValidationError

from mmbatch.jobs.scan.cells import CellItem, media_values
from mmbatch.jobs.scan.clips import cell_items
from mmbatch.jobs.scan.locator import decode_base64
from mmbatch.jobs.scan.stretches import with_stretch
from mmbatch.jobs.sources.text_files import NOT_TEXT
from mmbatch.models.errors import RowError
from mmbatch.models.inputs.message import Message
from mmbatch.pipeline.media.sniff import CELL_MODALITIES, DOCUMENT, MODALITIES
from mmbatch.pipeline.request import View
from mmbatch.pipeline.settings import VideoSettings

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_VIDEO_KEYS = {
    **dict.fromkeys(["fps", "sample_fps"], "fps"),
    **dict.fromkeys(["frames", "nframes", "num_frames"], "frames"),
    "max_frames": "max_frames",
}
_STRETCH_KEYS = {
    **dict.fromkeys(["start", "video_start", "audio_start"], "start"),
    **dict.fromkeys(["end", "video_end", "audio_end"], "end"),
}
_FILE_KEYS = {"file_data", "file_url", "filename"}
# They say how the media is given or called, and nothing about how to show it.
_DESCRIBING_KEYS = {"format", "mime_type", "media_type", "uuid", "id", "index", "cache_control"}
_CARRYING_KEYS = {"type", "url", "path", "data", "bytes", "base64", "array", "sampling_rate"}


class MessageReader:
    """A part that names a modality and holds no media gives an item whose value is None."""

    def __init__(self, column: str) -> None:
        self._column = column
        self.ignored_keys: set[str] = set()  # of all the media parts so far

    def read(self, cell: Any) -> list[Message[CellItem]]:
        """From a list, or its JSON. Arrow gives every part every key, so nulls are skipped."""
        if isinstance(cell, str | bytes):
            try:
                cell = json.loads(cell)
            except (ValueError, RecursionError):
                raise RowError("the cell is not a list of messages in JSON") from None
        if not isinstance(cell, list) or not cell:
            raise RowError("the cell holds no list of messages")
        messages = []
        for number, message in enumerate(cell, 1):
            try:
                messages.append(self._read_message(message))
            except RowError as error:
                raise RowError(f"message {number}: {error}") from None
        if messages[-1].role == "system":
            raise RowError("the last message is the system's, so there is nothing to answer")
        return messages

    def _read_message(self, message: Any) -> Message[CellItem]:
        if not isinstance(message, dict):
            raise RowError("it is not an object with a role and content")
        role = message.get("role")
        if message.get("tool_calls") or role in ("tool", "function"):
            raise RowError("tool calls are not supported")
        if not isinstance(role, str) or role not in ROLES:
            raise RowError(f"its role is not one of {', '.join(ROLES)}")
        content = message.get("content")
        if content is None or content == []:
            raise RowError("it has no content")
        if not isinstance(content, list):
            content = [content]
        parts: list[str | CellItem] = []
        for modality in MODALITIES:  # Ollama lists a message's images beside its content
            values = list(media_values(message.get(f"{modality}s")))
            parts += cell_items(modality, values, self._column)
        for part in content:
            parts += self._read_part(part)
        return Message(ROLES[role], parts)

    def _read_part(self, part: Any) -> list[str] | list[CellItem]:
        if isinstance(part, str):
            part = {"type": "text", "text": part}
        if not isinstance(part, dict) or not isinstance(part.get("type"), str):
            raise RowError("a part has no type")
        part_type = part["type"]
        modality = part_type.removeprefix("input_").removeprefix("output_").removesuffix("_url")
        if modality == "text":
            text = part.get("text")
            if not isinstance(text, str) or NOT_TEXT.search(text):
                raise RowError("a text part has no valid text")
            return [text]
        if modality == "file":
            modality = DOCUMENT
        if modality not in CELL_MODALITIES:
            raise RowError(f"parts of type {part_type[:40]!r} are not supported")
        cell, keys = _split_part(part, modality)
        if "file_id" in keys:
            raise RowError("a part names a `file_id` at a provider; give its `file_data` or a URL")
        values = list(media_values(_unwrapped(cell))) or [None]
        return cell_items(modality, values, self._column, self._view_of(keys, modality))

    def _view_of(self, keys: dict[str, Any], modality: str) -> View | None:
        video = {}
        times = {}
        for key, value in keys.items():
            if modality == "video" and key in _VIDEO_KEYS:
                video[_VIDEO_KEYS[key]] = value
            elif modality in ("video", "audio") and key in _STRETCH_KEYS:
                if value != 0:
                    times[_STRETCH_KEYS[key]] = value
            elif (key, value) != ("detail", "auto"):
                self.ignored_keys.add(key)
        view = with_stretch(None, times.get("start"), times.get("end"))
        if not video:
            return view
        try:
            settings = VideoSettings.model_validate(video)
        except ValidationError as error:
            first = error.errors()[0]
            place = f"`{first['loc'][0]}` of a video part" if first["loc"] else "a video part"
            raise RowError(f"{place} is wrong: {first['msg']}") from None
        return (view or View())._replace(
            fps=settings.fps, frames=settings.frames, max_frames=settings.max_frames
        )


def _split_part(part: dict[str, Any], modality: str) -> tuple[Any, dict[str, Any]]:
    """Its media, for which each tool has its own key, and the keys that say how to show that."""
    keys = {key: value for key, value in part.items() if value is not None}
    cell = None
    own_keys = (part["type"], f"{modality}_url", modality)
    for key in (*own_keys, "url", "path", "base64", "data", "file_data", "file_url"):
        if key in keys:
            cell = keys.pop(key)
            break
    if isinstance(cell, dict):
        keys |= {key: value for key, value in cell.items() if value is not None}
    for key in _DESCRIBING_KEYS | _CARRYING_KEYS | _FILE_KEYS:
        keys.pop(key, None)
    return cell, keys


def _unwrapped(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value.get("url"):
        return value["url"]
    data = value.get("data")
    if isinstance(data, str) and not data.startswith("data:"):
        return decode_base64(data)
    return data if isinstance(data, str | bytes) else value
