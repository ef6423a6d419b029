"""Settles which column `each` cuts, and refuses an `each` that can't work."""

from importlib.util import find_spec

from mmbatch.jobs.scan.columns import MESSAGES, Columns
from mmbatch.jobs.scan.excerpts import Excerpter
from mmbatch.jobs.spec.each import Each
from mmbatch.jobs.spec.job import Job
from mmbatch.models.errors import JobError

EXTRAS = {"scene": ("scenedetect", "scenes"), "speech": ("silero_vad", "speech")}


def make_excerpter(job: Job, columns: Columns, *, transcribes: bool) -> Excerpter | None:
    if job.each is None:
        return None
    return Excerpter(job.each, _column_to_cut(job.each, columns), job.audio.track, transcribes)


def check_library(each: Each | None) -> None:
    if each and each.by in EXTRAS:
        module, extra = EXTRAS[each.by]
        if not find_spec(module):
            raise JobError(
                f"`each: {each.by}` needs the extra '{extra}', on every host that decodes. "
                f'In a clone of mmbatch: pip install ".[{extra}]"'
            )


def _column_to_cut(each: Each, columns: Columns) -> str:
    kinds = dict(columns.kinds)
    kinds |= {name: modality for modality, name in columns.beside_messages.items()}
    taken = ", ".join(f"'{name}' as {kind}" for name, kind in kinds.items()) or "no column"
    if each.column:
        kinds = {each.column: kinds.get(each.column, "")}
    ranks = [each.modalities, (MESSAGES,)]
    if each.by == "page":  # a photo beside a document stays whole
        ranks.insert(0, each.modalities[:1])
    for rank in ranks:
        names = [name for name, kind in kinds.items() if kind in rank]
        if len(names) > 1:
            raise JobError(
                f"`each: {each.by}` could cut '{names[0]}' or '{names[1]}'. Say which, as in "
                f"`each: {{by: {each.by}, column: {names[0]}}}`."
            )
        if names:
            return names[0]
    column = f" '{each.column}'" if each.column else ""
    raise JobError(
        f"`each: {each.by}` needs a column{column} of {' or '.join(each.modalities)} in the "
        f"prompt, which has {taken}. If a column was mistaken, set it in `media`, as in "
        f"`media: {{{each.column or 'COLUMN'}: {each.modalities[0]}}}`."
    )
