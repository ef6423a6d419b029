"""Puts the parts of a scan together, for a run or for a plan."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmbatch.jobs.cluster.workers import Cluster
from mmbatch.jobs.output.folder import OutputFiles
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.run.preflight import CheckedJob
from mmbatch.jobs.run.scanning.cutter import Cutter
from mmbatch.jobs.run.scanning.drawing import draw_rows
from mmbatch.jobs.run.scanning.known_sources import KnownSources
from mmbatch.jobs.run.scanning.open_splits import OpenSplits
from mmbatch.jobs.run.scanning.readers import Readers
from mmbatch.jobs.run.scanning.record import Record
from mmbatch.jobs.run.scanning.scan import Scan
from mmbatch.jobs.run.scanning.scanners import Scanners
from mmbatch.jobs.run.scanning.sizes import SplitSizes
from mmbatch.jobs.run.steps.resolving import Resolver
from mmbatch.jobs.scan.request_hashes import RequestHasher


@dataclass(frozen=True)
class Scanning:
    readers: Readers  # the driver's own
    record: Record
    scanners: Scanners
    sizes: SplitSizes
    splits: OpenSplits
    cutter: Cutter
    scan: Scan
    hasher: RequestHasher


def open_scanning(
    checked: CheckedJob,
    answer_settings: dict[str, Any],
    ledger: Ledger,
    folder: OutputFiles | None,
    resources: ExitStack,
    *,
    own_names: list[str],
    gets_answers: bool,
    cluster: Cluster | None = None,
    run_id: str = "",
) -> Scanning:
    """`own_names` are the columns that the driver needs. Without a cluster, it scans alone.

    A plan, and a run that only encodes, get no answers.
    """
    job = checked.job
    settings = checked.scan_settings(answer_settings)
    readers = resources.enter_context(closing(Readers(settings)))
    record = resources.enter_context(closing(Record(folder, settings.fingerprint)))
    known = resources.enter_context(closing(KnownSources(record)))
    hasher = RequestHasher(settings.tasks, answer_settings, settings.steps)
    resources.callback(hasher.close)
    scanners = Scanners(readers, known, cluster, run_id, is_remote=bool(cluster and job.scheduler))
    sizes = SplitSizes(settings)
    splits = OpenSplits(job.scratch_size)
    cutter = Cutter(checked.rows, settings, own_names, record, sizes, _drawn_rows(checked))
    resolver = Resolver(() if settings.pooled else settings.steps, hasher, ledger, gets_answers)
    scan = Scan(readers, scanners, record, hasher, resolver, sizes, splits)
    return Scanning(readers, record, scanners, sizes, splits, cutter, scan, hasher)


def _drawn_rows(checked: CheckedJob) -> NDArray[np.int64] | None:
    job = checked.job
    if job.sample is None:
        return None
    count = checked.row_count
    if count is None:
        count = sum(map(len, checked.rows.batches([], job.limit)))
    return draw_rows(count, job.sample, job.seed)
