"""A run's report as `mmbatch.run` returns it."""

from typing import Any

import yaml

from mmbatch.jobs.report.summary import summarise


class Report(dict[str, Any]):
    """A dict that prints as the command's summary. `dict(report)` prints every key."""

    def __repr__(self) -> str:
        try:
            return summarise(self)
        except KeyError:  # its owner has taken keys out
            return super().__repr__()

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles are plain, so that they load without mmbatch."""
        return dict, (dict(self),)


for dumper in (yaml.SafeDumper, yaml.Dumper):  # they know a dict only by its exact type
    yaml.add_representer(Report, yaml.SafeDumper.represent_dict, dumper)
