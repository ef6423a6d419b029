"""The calls between the driver and the stages, and what they carry. It needs no torch."""

import enum
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from mmbatch.models.checkpoint import Checkpoint
from mmbatch.models.errors import JobError, cause_of
from mmbatch.models.families import GENERIC_FAMILY, PLAIN_FAMILY
from mmbatch.models.families.memo import Memo
from mmbatch.models.inputs.layout import ItemKey, ItemLayout
from mmbatch.models.inputs.processed import Processed
from mmbatch.pipeline.keys import ItemKeys
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.request import Answer, Item, Request, RequestHash
from mmbatch.pipeline.server_settings import ServerSettings
from mmbatch.pipeline.settings import (
    AnswerSettings,
    AudioSettings,
    Decoding,
    EngineSettings,
    ImageSettings,
    Limits,
    VideoSettings,
)
from mmbatch.pipeline.store.key_filter import KeyFilter

if TYPE_CHECKING:
    from mmbatch.models.families.base import Family

SHIPMENT_BYTES = 64 << 20
"""Once a parcel's processed items pass this, its other requests are deferred."""

BackendName = Literal["engine", "transformers", "server"]
Layouts = dict[Item, ItemLayout]
Handoffs = dict[RequestHash, bytes]


class Mode(enum.Enum):
    """What a run makes of each request."""

    ANSWER = enum.auto()  # `mmbatch run`
    ENCODE = enum.auto()  # `mmbatch encode`: it fills the store, and touches no output
    EMBED = enum.auto()  # `mmbatch encode --embeddings`: the mean of the request's embeddings


@dataclass(frozen=True)
class Remote:
    """How a worker on another host finds its own copies."""

    model: str
    revision: str | None
    store: Path | None  # None for the host's default
    adapter: str | None = None
    adapter_revision: str | None = None


@dataclass(frozen=True)
class Server:
    """The server that answers the job."""

    settings: ServerSettings
    model: str  # the server's name for it

    @property
    def transcribes(self) -> bool:
        return self.settings.transcribes(self.model)


@dataclass(frozen=True)
class Setup:
    """All that a stage needs to know of the job."""

    run_id: str
    mode: Mode
    backend: BackendName
    checkpoint: Checkpoint
    fingerprint: str  # of the checkpoint
    processor: dict[str, Any]
    image: ImageSettings
    video: VideoSettings
    audio: AudioSettings
    device: str
    precision: str
    store: Path
    store_size: int
    limits: Limits
    engine: EngineSettings
    answering: tuple[AnswerSettings, ...]  # for each task
    commit_seconds: float
    remote: Remote | None
    server: Server | None = None
    generic: bool = False  # the engine runs the model through the generic family
    modalities: tuple[str, ...] = ()  # of the requests, on which that family is checked
    may_fall_back: bool = False  # to transformers, if it fails the check
    obstacle: str | None = None  # why it has fallen back
    dataset: str = ""  # where the input lies, by which the store knows earlier runs on it
    item_count: int | None = None  # distinct items to look up, if the scan has ended
    keeps_model: bool = False  # in this process, for its next run
    model_number: int = 0  # among the job's models. A worker holds one at a time

    def fallen_back(self, obstacle: str) -> "Setup":
        """The setup for a model that the engine can't run. It may refuse the job."""
        if not self.may_fall_back:
            raise engine_refusal(obstacle)
        return replace(self, backend="transformers", generic=False, obstacle=obstacle)

    def family(self) -> "Family":
        class_path = GENERIC_FAMILY if self.generic else None
        if self.backend == "transformers":
            class_path = PLAIN_FAMILY
        family_class = self.checkpoint.family.family_class(class_path)
        audio = self.audio.for_speech_models
        adapter = self.checkpoint.adapter_folder
        family = family_class(self.checkpoint.folder, self.processor, audio, adapter=adapter)
        family.max_pixels = self.image.max_pixels
        if class_path is None:  # the other families run transformers' own models
            family.memo = Memo(self.checkpoint.folder, adapter, self.fingerprint)
        return family

    def decoding(self, family: "Family", item: Item) -> Decoding:
        decoding = self.decoding_for_any_model(item)
        video = decoding.video
        if item.modality == "video":
            video = video.with_defaults(*family.video_defaults())
        return replace(decoding, video=video, context_seconds=family.context_seconds())

    def decoding_for_any_model(self, item: Item) -> Decoding:
        decoding = Decoding(self.image, self.video, self.limits, audio=self.audio)
        return item.view.applied_to(decoding) if item.view else decoding

    def item_keys(self, arithmetic: str) -> ItemKeys:
        """`arithmetic` is the precision that the replica's hardware makes of the job's."""
        fingerprint = self.family().recall(
            "encoder fingerprint", partial(self.checkpoint.encoder_fingerprint, self.fingerprint)
        )
        if self.generic:  # a family's own code lays its items out differently
            arithmetic += " in the generic family"
        return ItemKeys(fingerprint, arithmetic, self.processor, self.image, self.video, self.audio)


@dataclass(frozen=True)
class Hardware:
    device: str
    precision: str
    replicas: int
    obstacle: str | None = None  # why this worker has fallen back to transformers


@dataclass(frozen=True)
class StoreUse:
    """The room that a parcel's items take in a store."""

    store: bytes  # its identity
    capacity: int
    sizes: dict[ItemKey, int]  # in bytes


@dataclass(frozen=True)
class StoreContents:
    """Enough to tell, on the driver, which items a store has."""

    keys: ItemKeys
    stored: KeyFilter
    evicted: KeyFilter


@dataclass(frozen=True)
class StoreLookup:
    """Which items the store has. The pin holds every key, stored or still to be sent."""

    pin: bytes
    keys: dict[Item, ItemKey]
    layouts: Layouts  # of the items that it has
    use: StoreUse | None = None  # of those too


@dataclass(frozen=True)
class Parcel:
    """Requests to prepare. Each of their items has a layout or its content, never both."""

    requests: list[Request]
    keys: dict[Item, ItemKey]
    layouts: Layouts
    contents: dict[Item, Content]


@dataclass
class Prepared:
    """A parcel on its way. Each request is in one of `handoffs`, `failures` and `deferred`."""

    handoffs: Handoffs = field(default_factory=dict)
    failures: dict[RequestHash, Answer] = field(default_factory=dict)
    deferred: list[RequestHash] = field(default_factory=list)
    keys: dict[Item, ItemKey] = field(default_factory=dict)
    shipped: dict[Item, Processed] = field(default_factory=dict)
    decoded: list[Item] = field(default_factory=list)
    out_of_reach: list[Item] = field(default_factory=list)  # their requests are deferred
    bytes_read: int = 0  # of media
    seconds: float = 0.0

    def shipped_layouts(self) -> Layouts:
        return {item: processed.layout for item, processed in self.shipped.items()}


@dataclass(frozen=True)
class Encoded:
    prepared: Prepared  # without its pixels
    stored: list[Item]
    errors: dict[Item, str]
    shipped_bytes: int
    seconds: float
    units: int = 0  # of the stored items
    store_seconds: float = 0.0  # the part of `seconds` in which it waited for the store's disk
    use: StoreUse | None = None  # of the stored items


@dataclass
class Generated:
    answers: dict[RequestHash, Answer] = field(default_factory=dict)
    missed: list[RequestHash] = field(default_factory=list)  # their embeddings left the store
    returned: list[RequestHash] = field(default_factory=list)  # the engine had to start afresh
    prefill_tokens: int = 0
    steps: int = 0
    graph_steps: int = 0  # that replayed a CUDA graph
    busy: bool = False  # the engine wants more steps before it wants more requests
    seconds: float = 0.0
    kernels: dict[str, list[str]] = field(default_factory=dict)  # by operation, all so far


class Preparer(Protocol):
    """The stage of a decode worker."""

    def expect_media(self) -> None:
        """Loads what only items that come as content need. Otherwise the first of them does."""

    def prepare(self, parcel: Parcel) -> Prepared:
        """Decodes and processes the items that come as content, and lays out the prompts."""

    def close(self) -> None: ...


class Backend(Protocol):
    """The stages of a model worker. Each parcel passes `look_up`, `encode` and `generate`."""

    def hardware(self) -> Hardware: ...

    def reset(self, halvings: int) -> None:
        """Drops every request and pin, and halves the batch at least this often."""

    def store_identity(self) -> bytes:
        """Equal for replicas that share a store."""

    def store_contents(self, most_bytes: int) -> StoreContents | None:
        """In filters of at most this size together. None if there is no store."""

    def look_up(self, items: list[Item]) -> StoreLookup:
        """Pins the items until `generate` is given that pin."""

    def encode(self, prepared: Prepared) -> Encoded:
        """Encodes the shipped items. They may reach the store's disk later."""

    def generate(self, handoffs: Handoffs, *, pin: bytes | None, drain: bool) -> Generated:
        """Takes requests, works for a short while, and returns the answers that are ready.

        Other requests stay for later calls. `drain` says that no more will come.
        """

    def flush(self) -> None:
        """Returns once all that was encoded is on the store's disk."""

    def close(self) -> None: ...


def engine_refusal(obstacle: str) -> JobError:
    return JobError(f"The engine can't run this model: {obstacle}. Set `backend: transformers`.")


def refusal_to_load(error: Exception) -> str:
    """What the user is told of a stage that can't be built. A processor may raise anything."""
    if isinstance(error, JobError):
        return str(error)
    return f"The model can't be loaded. {cause_of(error)}"
