"""What the driver and the stages send each other. Reading these needs no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmbatch.models.checkpoint import Checkpoint
from mmbatch.models.inputs.layout import ItemKey, ItemLayout
from mmbatch.models.inputs.processed import Processed
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.request import Answer, Item, Request, RequestHash
from mmbatch.pipeline.settings import (
    AnswerSettings,
    AudioSettings,
    EngineSettings,
    Limits,
    VideoSettings,
)

if TYPE_CHECKING:
    from mmbatch.models.families.base import Family

SHIPMENT_BYTES = 64 << 20
"""Once a shard's processed items pass this, its other requests are deferred."""


@dataclass(frozen=True)
class Remote:
    """How a worker on another host finds its own copies."""

    model: str
    revision: str | None
    store: Path | None  # None for the host's default


@dataclass(frozen=True)
class Setup:
    """All that a stage needs to know of the job."""

    checkpoint: Checkpoint
    fingerprint: str  # of the checkpoint
    processor: dict[str, Any]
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
    generates: bool
    pools: bool  # answers each request with the mean of its embeddings
    remote: Remote | None
    run: str

    def family(self) -> "Family":
        family_class = self.checkpoint.family.family_class()
        return family_class(
            self.checkpoint.folder, self.processor, self.audio.model_dump(exclude_none=True)
        )


@dataclass(frozen=True)
class Hardware:
    device: str
    precision: str
    replicas: int


@dataclass(frozen=True)
class StoreLookup:
    """The receiver's reply to a look-up. Its pin pins every key, held or still to be sent."""

    pin: bytes
    keys: dict[Item, ItemKey]
    layouts: dict[Item, ItemLayout]


@dataclass(frozen=True)
class Shard:
    """Requests to prepare. Each of their items has a layout or a content, never both."""

    requests: list[Request]
    keys: dict[Item, ItemKey]
    layouts: dict[Item, ItemLayout]
    contents: dict[Item, Content]


@dataclass
class Prepared:
    """A shard on its way. Each request is in one of `handoffs`, `failures` and `deferred`."""

    handoffs: dict[RequestHash, bytes] = field(default_factory=dict)
    failures: dict[RequestHash, Answer] = field(default_factory=dict)
    deferred: list[RequestHash] = field(default_factory=list)
    keys: dict[Item, ItemKey] = field(default_factory=dict)
    shipped: dict[Item, Processed] = field(default_factory=dict)
    decoded: list[Item] = field(default_factory=list)
    seconds: float = 0.0


@dataclass(frozen=True)
class Encoded:
    prepared: Prepared  # without its pixels
    stored: list[Item]
    errors: dict[Item, str]
    shipped_bytes: int
    seconds: float
    units: int = 0  # of the stored items


@dataclass
class Generated:
    answers: dict[RequestHash, Answer] = field(default_factory=dict)
    missed: list[RequestHash] = field(default_factory=list)  # their embeddings left the store
    returned: list[RequestHash] = field(default_factory=list)  # the engine had to start afresh
    prefill_tokens: int = 0
    busy: bool = False  # the engine wants more steps before it wants more requests
    seconds: float = 0.0
