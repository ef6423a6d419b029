"""The names of an output's files. Each says which shard owns the file: STEM.I-of-N.ENDING."""

import re
import uuid

from mmbatch.jobs.spec.shard import WHOLE, Shard

OWN = "_mmbatch"
"""The subfolder for all that is not the table. Readers of Parquet skip such a name."""
PART = ".parquet"
ASIDE = ".aside"
STAGED = ".partial"
RECORD = ".scan"
COPY = ".copy"
"""A part as it was before a change of N, kept until every new shard has run."""
ADOPTED = "adopted"
"""Says that a shard has run since N changed."""
DISCARDED = "discarded"
"""While this file is there, parts are being deleted: those that it lists, or all if it is empty."""
NOTE = ".settings"
"""Tells the other shards with which settings a shard is running."""
REPORT = "report"
TOTAL_REPORT = f"{OWN}/{REPORT}.json"
"""That of a run without `shard`, or the sum of the shards' reports."""
NOBODY = Shard(0, 0)
"""Its files are former ones under every N, so all shards read them."""
_TAG = re.compile(r"\.([0-9]+)-of-([0-9]+)(?=\.|$)")


def tagged(stem: str, shard: Shard, ending: str = "") -> str:
    """A job without `shard` has no tag, as in the first release."""
    if shard == WHOLE:
        return stem + ending
    return f"{stem}.{shard.number}-of-{shard.total}{ending}"


def owner_of(name: str) -> Shard:
    tag = _TAG.search(name.rpartition("/")[2])
    return Shard(int(tag[1]), int(tag[2])) if tag else WHOLE


def stem_of(name: str) -> str:
    return name.rpartition("/")[2].partition(".")[0]


def random_name(shard: Shard, ending: str) -> str:
    """From the output folder. Only parts lie in the folder itself."""
    stem = uuid.uuid4().hex
    if ending in (PART, ASIDE, COPY):
        stem = f"part-{stem}"
    name = tagged(stem, shard, ending)
    return name if ending == PART else f"{OWN}/{name}"


def out_of_sight(part: str, ending: str) -> str:
    """The name of a part that has been set aside, or of its copy."""
    return f"{OWN}/{part.removesuffix(PART)}{ending}"
