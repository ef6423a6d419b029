"""All that a process needs to know of the job to scan its rows."""

from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version

from mmbatch.jobs.scan.cells import CellItem
from mmbatch.jobs.scan.columns import TEXT, Columns
from mmbatch.jobs.scan.excerpts import Excerpter
from mmbatch.jobs.scan.locator import Locator
from mmbatch.jobs.spec.input_settings import FetchSettings
from mmbatch.jobs.spec.shard import Shard
from mmbatch.jobs.spec.steps import Step
from mmbatch.jobs.spec.task import Task
from mmbatch.models.families import FamilyEntry
from mmbatch.models.inputs.message import Message
from mmbatch.pipeline.keys import canonical, hash_fields
from mmbatch.pipeline.settings import Limits


@dataclass(frozen=True)
class ScanSettings:
    tasks: dict[str, Task]
    columns: Columns
    locator: Locator
    fetch: FetchSettings
    limits: Limits
    shard: Shard
    recheck: str = "changed"
    pooled: bool = False  # a row makes one request, of its media alone
    excerpter: Excerpter | None = None  # with `each`
    steps: tuple[Step, ...] = ()  # for each task
    examples: tuple[list[Message[CellItem]], ...] = ()  # the same
    families: tuple[FamilyEntry, ...] = ()  # the same, if they differ
    embeds_text: bool = False  # of a pooled row that has no media
    is_sampled: bool = False  # only some of a split's rows are scanned

    @property
    def slots_a_row(self) -> int:
        return 1 if self.pooled else len(self.tasks)

    @property
    def may_have_media(self) -> bool:
        return any(kind != TEXT for kind in self.columns.kinds.values())

    @property
    def column_names(self) -> list[str]:
        """Without any column a batch would lose its length."""
        return self.columns.names or self.columns.schema.names[:1]

    @cached_property
    def fingerprint(self) -> str:
        """Under equal fingerprints, equal rows with equal media are scanned alike."""
        columns = self.columns
        described = [
            [task.model_dump(mode="json", exclude={"max_tokens"}) for task in self.tasks.values()],
            [str(columns.schema.field(name)) for name in columns.names],
            [columns.kinds, dict(columns.stated), columns.beside_messages, columns.modalities],
            [
                self.locator.describe(),
                self.fetch.allow_private,
                self.fetch.bytes,
                self.limits.bytes,
            ],
            [self.shard, self.pooled, self.excerpter, version("mmbatch")],
            [self.examples, self.families, self.embeds_text, self.is_sampled],
        ]
        return hash_fields(canonical(described)).hex()
