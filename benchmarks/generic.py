"""Times a job on its model's own family, and on the generic family."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.contenders import run_mmbatch

TARGET = 1.6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("settings", nargs="*", help="such as precision=float32")
    arguments = parser.parse_args()
    job = arguments.job
    settings = [*arguments.settings, "backend=engine"]
    with tempfile.TemporaryDirectory() as scratch:
        # The first run of a checkpoint checks it, and later ones remember that.
        run_mmbatch(job, Path(scratch, "check"), *settings, "limit=1", MMBATCH_FAMILY="generic")
        own = run_mmbatch(job, Path(scratch, "own"), *settings, MMBATCH_FAMILY="")
        generic = run_mmbatch(job, Path(scratch, "generic"), *settings, MMBATCH_FAMILY="generic")
    for name, timing in (("own", own), ("generic", generic)):
        seconds = timing.report["seconds"]
        print(
            f"{name}: {timing.whole:.1f} s in all, {timing.steady:.1f} s after start-up (encoding "
            f"{seconds['encode']:.1f}, generating {seconds['generate']:.1f}), {timing.mib:.0f} MiB"
        )
    same = sum(
        ours == theirs for ours, theirs in zip(generic.responses, own.responses, strict=True)
    )
    ratio = generic.whole / own.whole
    print(f"{same} of {len(own.responses)} answers are equal")
    verdict = "met" if ratio <= TARGET else "MISSED"
    print(f"generic takes {ratio:.2f} times as long; target {verdict}: {TARGET}")


if __name__ == "__main__":
    main()
