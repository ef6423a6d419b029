"""What the commands print: a run's closing summary, and a plan."""

from itertools import chain, islice
from typing import Any

from mmbatch.jobs.report.step_lines import cascade_lines, model_names, skipped_lines, step_lines
from mmbatch.jobs.spec.shard import Shard

MOST_MATRIX_SIDE = 8
ERRORS_SHOWN = 3
RANGES_SHOWN = 20


def cut_off_note(count: int) -> str:
    return f"{count:,} {'row was' if count == 1 else 'rows were'} cut off by `max_tokens`."


def summarise(report: dict[str, Any], verb: str = "answered") -> str:
    seconds = report["seconds"]
    hardware = f" on {report['device']} in {report['precision']}" if report["device"] else ""
    media = f"{report['store_hits']:,} found in the store, {report['media_encoded']:,} encoded"
    if report.get("backend") == "server":
        media = f"{report['media_encoded']:,} sent to the server"
    lines = [
        f"Rows:    {report['rows']:,} in all; {report['rows_answered']:,} {verb}, "
        f"{report['rows_reused']:,} reused from earlier runs, {report['rows_failed']:,} failed",
        *_shard(report),
        *_columns(report),
        *_work(report, media, "computed"),
        *(f"Skipped: {printable(line)}" for line in skipped_lines(report)),
        *(f"Cascade: {printable(line)}" for line in cascade_lines(report)),
        f"Model:   {printable(model_names(report))}, on {backend_name(report)}",
        f"Time:    {seconds['total']:.1f} s{hardware}, {seconds['startup']:.1f} s to start",
        *_bottleneck(report),
        *_notes(report),
    ]
    for name, score in scores_by_task(report).items():
        lines += _accuracy(name, score)
    return "\n".join(lines + _errors(report, "Failed: "))


def summarise_plan(plan: dict[str, Any]) -> str:
    seconds = plan["estimated_seconds"]
    if seconds is None and any(step["after"] or step["cascade"] for step in plan.get("steps", [])):
        time = "unknown, since it depends on the answers; try a run with --sample 200"
    elif seconds is None:
        time = "unknown until this model has done such work here; a run with --limit 20 is enough"
    else:
        time = f"about {duration(seconds)}, at the rates of earlier runs"
    media = f"{plan['store_hits']:,} found in the store, {plan['media_to_encode']:,} to encode"
    lines = [
        f"Rows:    {plan['rows']:,} in all; {plan['rows_to_answer']:,} to answer, "
        f"{plan['rows_reused']:,} reused from earlier runs, {plan['rows_failed']:,} would fail",
        *_sample_note(plan),
        f"Runs on: {backend_name(plan)} ({plan['backend_reason']})",
        *(f"Step:    {printable(line)}" for line in step_lines(plan)),
        *_columns(plan),
        *_work(plan, media, "to compute"),
        f"Time:    {time}",
        *_errors(plan, "Refused:"),
        *(f"Advice:  {advice}" for advice in plan["advice"]),
    ]
    for name, prompt in plan.get("first_prompts", {"": plan["first_prompt"]}).items():
        if prompt:
            title = f"First prompt of {name}:" if name else "First prompt:"
            lines += ["", title, printable(prompt)]
    return "\n".join(lines)


def _sample_note(plan: dict[str, Any]) -> list[str]:
    if not plan["rows_sampled"]:
        return []
    return [f"Sample:  the counts are estimates, from {plan['rows_sampled']:,} of the rows"]


def state_of(report: dict[str, Any]) -> str:
    """How far the run or the shards of a stored report are. Empty for a run that has finished."""
    sentences = []
    if "shards" in report:
        sentences.append(_shards_finished(report["shards_unfinished"], len(report["shards"])))
    if report.get("running"):
        sentence = f"Still running at {report['updated']}"
        if report["seconds_left"] is not None:
            sentence += f", with about {duration(report['seconds_left'])} left"
        sentences.append(f"{sentence}. A run that was killed stays so until it is run again.")
    elif not report["finished"] and "shards" not in report:
        sentences.append("The last run broke off. The same command resumes it.")
    return " ".join(sentences)


def backend_name(report: dict[str, Any]) -> str:
    backend = report.get("backend", "engine")  # the first release had no other
    if backend == "server":
        return f"the server at {', '.join(report['job']['server']['url'])}"
    if backend == "transformers":
        return "transformers' generate"
    return "mmbatch's engine"


def scores_by_task(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A job without `tasks` has its score at the report's top, and here under an empty name."""
    if "accuracy" not in report:
        return {}
    return dict(report.get("tasks", {"": report}))


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def _shard(report: dict[str, Any]) -> list[str]:
    if "shards_unfinished" not in report:
        return []
    shard = Shard.parse(report["job"]["shard"])
    others = _shards_finished(report["shards_unfinished"], shard.total)
    return [f"Shard:   {shard}, to which these figures belong. {others}"]


def _shards_finished(unfinished: list[int], total: int) -> str:
    if not unfinished:
        return f"All {total:,} shards have finished."
    finished = total - len(unfinished)
    return f"Shards finished: {finished:,} of {total:,}. Not finished: {_ranges(unfinished)}."


def _ranges(numbers: list[int]) -> str:
    """As a job array takes them: 1,4-7."""
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    texts = [str(first) if first == last else f"{first}-{last}" for first, last in ranges]
    if len(texts) > RANGES_SHOWN:
        return ",".join(texts[:RANGES_SHOWN]) + " and more (see report.json)"
    return ",".join(texts)


def _columns(counts: dict[str, Any]) -> list[str]:
    """What each column in the prompts was taken for."""
    taken = [f"{printable(name)} as {kind}" for name, kind in counts.get("columns", {}).items()]
    return [f"Columns: {', '.join(taken)}"] if taken else []


def _work(counts: dict[str, Any], media: str, computed: str) -> list[str]:
    lines = []
    items = counts["media_items"]
    if items:
        lines.append(f"Media:   {items:,} items, {counts['media_unique']:,} distinct; {media}")
    tokens = counts["prompt_tokens"]
    if tokens:
        if "output_tokens" in counts:
            generated = f"{counts['output_tokens']:,} generated"
        else:
            generated = f"at most {counts['most_output_tokens']:,} to generate"
        saved = max(0, 1 - counts["prefill_tokens"] / tokens)
        lines.append(
            f"Prompts: {tokens:,} tokens, {counts['prefill_tokens']:,} {computed} "
            f"({saved:.0%} saved); {generated}"
        )
    return lines


def _bottleneck(report: dict[str, Any]) -> list[str]:
    found = report.get("bottleneck")
    if not found:
        return []
    stage = found["stage"].replace("startup", "start-up")
    return [f"Slowest: {stage}, with {found['share']:.0%} of the time. {found['advice']}"]


def _notes(report: dict[str, Any]) -> list[str]:
    lines = []
    if report.get("rows_unchecked"):
        lines.append(
            f"Note:    {report['rows_unchecked']:,} rows keep their answers unchecked, because "
            "their URLs could not be fetched. The next run checks them again."
        )
    if report.get("rows_cut_off"):
        lines.append(
            f"Note:    {cut_off_note(report['rows_cut_off'])} "
            "Raise it and run again: only those are answered again."
        )
    if report.get("store_too_small"):
        # Imported here, since a command loads this file before it starts its workers.
        from mmbatch.jobs.run.feeding.store_fit import size_advice

        lines.append(f"Note:    {size_advice(report['store_size_needed'])}")
    if report.get("answers_with_reasoning"):
        lines.append(
            f"Note:    {report['answers_with_reasoning']:,} answers hold the model's reasoning. "
            "`reasoning: separate` gives it a column of its own, and "
            "`chat_template_kwargs: {enable_thinking: false}` turns it off in many models."
        )
    if report.get("answers_looping"):
        lines.append(
            f"Note:    {report['answers_looping']:,} answers repeated themselves, and were "
            "stopped. Their `finish_reason` is repetition."
        )
    return lines


def _accuracy(task: str, score: dict[str, Any]) -> list[str]:
    start = "Labels:  "
    if task:
        start += f"{task}: "
    if not score["labelled"]:
        return [f"{start}no answered row has one, so there is no accuracy"]
    lines = [
        f"{start}accuracy {score['accuracy']:.1%} ({score['right']:,} of {score['labelled']:,})"
    ]
    matrix = score.get("confusion_matrix", {})
    if 0 < len(matrix) <= MOST_MATRIX_SIDE:
        lines += _matrix_lines(matrix)
    return lines


def _matrix_lines(matrix: dict[str, dict[str, int]]) -> list[str]:
    answers = list(dict.fromkeys(chain.from_iterable(matrix.values())))
    lines = [_matrix_line("label \\ answer", answers)]
    for label, counts in matrix.items():
        lines.append(_matrix_line(label, [f"{counts.get(answer, 0):,}" for answer in answers]))
    return lines


def _matrix_line(heading: str, cells: list[str]) -> str:
    return f"{'':9}{printable(heading):16.16}" + "".join(f" {cell:>9.9}" for cell in cells)


def _errors(counts: dict[str, Any], title: str) -> list[str]:
    commonest = islice(counts["errors"].items(), ERRORS_SHOWN)
    return [f"{title} {count:,} x {printable(error)}" for error, count in commonest]


def printable(text: str) -> str:
    """A cell's escape codes must not reach the terminal."""
    shown = []
    for character in text:
        if character.isprintable() or character in "\n\t":
            shown.append(character)
        else:
            shown.append(repr(character)[1:-1])
    return "".join(shown)
