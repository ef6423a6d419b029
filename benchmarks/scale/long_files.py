"""`each` on a long film and a long document, beside short ones, with the real stages."""

import io
from contextlib import suppress
from pathlib import Path

import av
import psutil

from benchmarks.scale.bench import Bench, note
from benchmarks.scale.processes import Host, Process, report_of
from tests.support.documents import numbered_pdf
from tests.support.media import clip, picture

MINUTES = (10, 120)
PAGES = (200, 2_000)
SCENE_SECONDS = 10
RATE = 25
SAME_MEMORY = 1.05  # like runs differ by this much


def long_files(bench: Bench) -> None:
    with Host(bench.folder, instant=False) as host:
        _pages(bench, host, 1)  # it fills the model's memo, so that the others start alike
        films = [_film(bench, bench.scaled(minutes)) for minutes in MINUTES]
        for each in (f"{SCENE_SECONDS}s", "scene"):
            short, long = (_peak_mib(bench, host, film, each) for film in films)
            bench.verdict(
                f"memory of all processes with `each: {each}`, from {MINUTES[0]} to {MINUTES[1]} "
                f"minutes: {short:,.0f} to {long:,.0f} MiB, {long / short:.2f}x",
                f"{SAME_MEMORY}x",
                long <= SAME_MEMORY * short,
            )
        short, long = (_pages(bench, host, bench.scaled(pages)) for pages in PAGES)
        note(f"after start-up: {short[1]:.1f} to {long[1]:.1f} s, {long[1] / short[1]:.1f}x")
        bench.verdict(
            f"ten times the pages: {short[0]:.1f} to {long[0]:.1f} s, {long[0] / short[0]:.1f}x",
            "11x",
            long[0] <= 11 * short[0],
        )


def _pages(bench: Bench, host: Host, count: int) -> tuple[float, float]:
    """The whole run's seconds, and those after its start-up."""
    file = bench.folder / f"{count}.pdf"
    file.write_bytes(numbered_pdf(count))
    output = bench.new_output()
    run = host.run(file, output, prompt="{document}Read it.", each="page", keep=[]).finish()
    report = report_of(output)
    if report["media_encoded"] != count:
        raise SystemExit(f"{report['media_encoded']} of {count} pages were encoded.")
    return run.seconds, report["seconds"]["total"] - report["seconds"]["startup"]


def _film(bench: Bench, minutes: int) -> Path:
    """Two still scenes in turn. They are encoded once, and their packets repeated."""
    frames = [picture(seed, (320, 180)) for seed in (1, 2) for _ in range(SCENE_SECONDS * RATE)]
    scenes = clip(frames, [number / RATE for number in range(len(frames))], "mp4", "libx264")
    file = bench.folder / f"{minutes}.mp4"
    with av.open(file, "w") as film, av.open(io.BytesIO(scenes)) as first:
        stream = film.add_stream_from_template(first.streams.video[0])
        for start in range(0, 60 * minutes, 2 * SCENE_SECONDS):
            with av.open(io.BytesIO(scenes)) as source:
                for packet in filter(lambda one: one.size, source.demux()):
                    packet.pts += int(start / packet.time_base)
                    packet.dts += int(start / packet.time_base)
                    packet.stream = stream
                    film.mux(packet)
    return file


def _peak_mib(bench: Bench, host: Host, film: Path, each: str) -> float:
    output = bench.new_output()
    keys = {"each": each, "video": {"frames": 2}, "keep": [], "store": output.with_suffix(".store")}
    run = host.run(film, output, prompt="{video}What happens?", **keys)
    samples = []
    run.finish(lambda: samples.append(_shared_once_mib(run)))
    rows = report_of(output)["rows_answered"]
    if rows * SCENE_SECONDS != 60 * int(film.stem):
        raise SystemExit(f"{film.name} has {rows} rows.")
    return max(samples)


def _shared_once_mib(run: Process) -> float:
    total = 0
    with suppress(psutil.Error):
        for process in run.family():
            total += process.memory_full_info().pss
    return total / 2**20
