"""Notes what earlier runs answered, and refuses answers that come from other settings."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

from mmbatch.jobs.output.folder import OutputFiles
from mmbatch.jobs.output.ledger import Ledger
from mmbatch.jobs.output.parts import Footer, has_vanished, stored_part
from mmbatch.jobs.output.setting_changes import raised_from, refuse_changes
from mmbatch.jobs.spec.answer_settings import settings_by_task
from mmbatch.models.checkpoint import BEFORE_ADAPTER
from mmbatch.models.errors import JobError


def load_answers(
    folder: OutputFiles, ledger: Ledger, settings: dict[str, Any], redone: Collection[str] = ()
) -> dict[str, int]:
    """Reads hashes, and leaves the answers where they are. Returns each file's last row key."""
    last_rows: dict[str, int] = {}
    if folder.is_discarded():
        return last_rows
    own = dict.fromkeys(folder.parts() + folder.parts_set_aside())
    for name in [*own, *folder.borrowed_parts()]:
        try:
            with stored_part(folder, name) as part:
                if part.footer.answers:
                    refuse_changes(folder.shown, part.footer.settings, settings, redone)
                outcomes = part.outcomes()
                last_rows[name] = max(outcomes.row_keys, default=-1)
                if part.footer.answers:
                    ledger.earlier.add(folder, name, part, outcomes, copy=name not in own)
                    ledger.earlier_max_tokens |= earlier_max_tokens(part.footer, settings)
        except JobError as error:
            if not has_vanished(error):
                raise
    ledger.earlier.seal(list(settings_by_task(settings).values()), ledger.earlier_max_tokens)
    return last_rows


def earlier_max_tokens(footer: Footer, settings: dict[str, Any]) -> set[int]:
    """Those under which a file's answers may have been given, apart from the job's own."""
    return {*footer.earlier_max_tokens, *raised_from(footer.settings, settings).values()}


def fingerprint_to_go_on_with(
    folder: OutputFiles, fingerprint: str, former: Callable[[], str | None]
) -> str:
    """An output of the first release keeps that release's fingerprint, and so its request hashes.

    `former` gives that one. It may be costly, so it is asked only where a footer differs.
    """
    if folder.is_discarded():
        return fingerprint
    for footer in _footers_with_answers(folder):
        earlier = str(footer.settings.get("model"))
        if earlier != fingerprint and BEFORE_ADAPTER not in earlier and earlier == former():
            return earlier
        break
    return fingerprint


def may_hold_answers(folder: OutputFiles) -> bool:
    """A part that is damaged, or from a newer release, may."""
    try:
        return any(True for _ in _footers_with_answers(folder))
    except JobError:
        return True


def _footers_with_answers(folder: OutputFiles) -> Iterator[Footer]:
    for name in folder.parts() + folder.parts_set_aside() + folder.borrowed_parts():
        try:
            with stored_part(folder, name) as part:
                footer = part.footer
        except JobError as error:
            if has_vanished(error):
                continue
            raise
        if footer.answers:
            yield footer
