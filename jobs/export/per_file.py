"""The formats that write a file for each media file: sidecars, text and subtitles."""

import os
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path

from mmbatch.jobs.export.answers import Chosen
from mmbatch.jobs.export.names import FileNames
from mmbatch.jobs.export.ordered import OrderedRows
from mmbatch.jobs.export.targets import Source, Targets
from mmbatch.jobs.export.texts import Rows, joined_text, segments_column, srt_text, vtt_text
from mmbatch.jobs.export.writing import Counts, new_file, refuse_to_replace
from mmbatch.models.errors import JobError

ENDINGS = {"sidecars": ".txt", "text": ".txt", "srt": ".srt", "vtt": ".vtt"}
NOTES_SHOWN = 5


class PerFile:
    def __init__(self, rows: OrderedRows, form: str, chosen: Chosen, names: FileNames) -> None:
        self._rows = rows
        self._form = form
        self._chosen = chosen
        self._names = names
        self._columns = rows.footer.rows
        has_times = segments_column(chosen) or self._columns.excerpts == "stretches"
        if form in ("srt", "vtt") and not has_times:
            raise JobError(
                "The output has no times for subtitles. Run the job with `audio.timestamps: true`, "
                "or with an `each` such as speech."
            )

    def write(self, folder: Path, counts: Counts, *, overwrite: bool) -> None:
        sources = (source for source, _ in self._files() if source)
        with closing(Targets(folder, sources)) as targets:
            if not overwrite:
                for source, rows in self._files():
                    name = targets.name_for(source) if source and self._has_answer(rows) else None
                    if name:
                        refuse_to_replace(folder / name)
            renamed = []
            for source, rows in self._files():
                if not self._has_answer(rows):
                    continue
                name = targets.name_for(source) if source else None
                obstacle = self._write_file(folder, name, rows)
                if obstacle:
                    counts.unwritten += 1
                    if counts.unwritten <= NOTES_SHOWN:
                        counts.notes.append(f"Row {rows[0]['row_index']} has no file: {obstacle}.")
                    continue
                counts.files += 1
                if source and name != source.choices()[0]:
                    renamed.append(name)
        if renamed:
            counts.notes.append(
                f"{len(renamed):,} files would have shared a name, so each has a longer one, "
                f"such as {renamed[0]!r}."
            )

    def _files(self) -> Iterator[tuple[Source | None, Rows]]:
        """The rows of each file that is to be written. A sidecar holds one."""
        chosen = self._chosen
        names = [*self._columns.names, self._names.column, chosen.name]
        names += [chosen.error_name, chosen.reason_name]
        all_rows = self._rows.rows([*names, segments_column(chosen) or chosen.name])
        key_names = self._columns.key_names if self._form == "sidecars" else ["row_index"]
        for _, group in groupby(all_rows, lambda row: [row[name] for name in key_names]):
            rows = list(group)
            first = rows[0]
            ending = ENDINGS[self._form]
            if "part_index" in key_names:
                ending = f".{first.get('page') or first['part_index']:04}{ending}"
            name = self._names.of(first)
            yield Source(name, f"row-{first['row_index']}", ending) if name else None, rows

    def _has_answer(self, rows: Rows) -> bool:
        return any(map(self._chosen.is_answered, rows))

    def _write_file(self, folder: Path, name: str | None, rows: Rows) -> str | None:
        """Returns why it could not."""
        if name is None:
            return f"its '{self._names.column}' gives it no name of its own"
        file = folder / name
        if not Path(os.path.realpath(file.parent)).is_relative_to(os.path.realpath(folder)):
            return f"a link in {name!r:.200} leads outside the folder"
        try:
            with new_file(file) as stream:
                stream.write(self._text(rows).encode())
        except OSError as error:
            return f"{name!r:.200} can't be written ({error.strerror})"
        return None

    def _text(self, rows: Rows) -> str:
        if self._form == "srt":
            return srt_text(rows, self._chosen)
        if self._form == "vtt":
            return vtt_text(rows, self._chosen)
        if self._form == "sidecars":
            return self._chosen.text_in(rows[0])
        return joined_text(rows, self._chosen, self._columns)
