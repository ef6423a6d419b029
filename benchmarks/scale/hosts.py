"""Four hosts, each with its own network and its own view of the disk. One is cut off halfway."""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.scale import data
from benchmarks.scale.bench import Bench, note
from benchmarks.scale.processes import Host, report_of, wait_until, wait_until_joined

ROWS = 4000
HOME, SHARING, LACKING, DIFFERING = range(4)
"""The driver's host; one that sees its files; one that sees none; one with other bytes there."""
WAIT_UNTIL_MADE = "print('made', flush=True); import signal; signal.pause()"


def four_hosts(bench: Bench) -> None:
    """With the tiny checkpoint's real stages and stores, and Dask's own time-outs."""
    if not has_namespaces():
        raise SystemExit("Namespaces can't be made here. That takes root, util-linux and iproute2.")
    rows = bench.scaled(ROWS)
    for form, write in data.FORMS.items():
        files, other_files = bench.new_folder(), bench.new_folder()
        file = write(files, rows, data.thumbnail)
        data.write_other_bytes(write, other_files, rows)
        expected = bench.new_output()
        with Host(bench.folder, instant=False) as host:
            host.run(file, expected).finish()
        alone = data.read_rows(expected)
        output = bench.new_output()
        with network(bench.folder, files, other_files) as hosts:
            scheduler = start_workers(hosts)
            report = run_with_cut(hosts, scheduler, file, output, cut_after=rows // 2)
        faults = data.check_output(output, rows, alone.__getitem__)
        losses = report["worker_losses"]
        answers = {row["response"] for row in alone}
        note(f"{len(answers):,} distinct answers, in {report['seconds']['total']:.0f} s")
        bench.verdict(
            f"four hosts, {rows:,} pictures {form}, workers lost {losses}: "
            f"{', '.join(faults) or 'the same answers as one host'}",
            "the same, with a loss",
            losses > 0 and not faults,
        )


def has_namespaces() -> bool:
    trial = "ip link add hub type bridge && ip link add type veth && nsenter -V && mount -t tmpfs"
    command = ["unshare", "--net", "--mount", "sh", "-c", f"{trial} none /tmp"]
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False


@contextmanager
def network(folder: Path, files: Path, other_files: Path) -> Iterator[list[Host]]:
    """Four hosts on a bridge, which reach nothing else. None sees another's cache or TMPDIR."""
    with ExitStack() as stack:
        hosts = [stack.enter_context(Host(folder, instant=False)) for _ in range(4)]
        for number, host in enumerate(hosts):
            host.prefix = ["unshare", "--net", "--mount"]
            holder = host.python("-c", WAIT_UNTIL_MADE)  # the namespaces last as long as it does
            wait_until(lambda holder=holder: "made" in holder.printed)
            host.prefix = ["nsenter", "-t", holder.pid, "--net", "--mount"]
            host.prefix += ["env", "-C", host.folder]
            host.address = f"10.77.0.{number + 1}"
            if number == HOME:
                _ip(host, "link add hub type bridge")
            else:
                _ip(hosts[HOME], f"link add port{number} type veth peer hub netns {holder.pid}")
                _ip(hosts[HOME], f"link set port{number} master hub up")
            _ip(host, f"address add {host.address}/24 dev hub")
            _ip(host, "link set hub up")
            _ip(host, "link set lo up")
            for other in hosts:
                if other is not host:
                    _on(host, "mount", "-t", "tmpfs", "none", other.folder)
        _on(hosts[LACKING], "mount", "-t", "tmpfs", "none", files)
        _on(hosts[DIFFERING], "mount", "--bind", other_files, files)
        yield hosts


def start_workers(hosts: list[Host]) -> str:
    """A worker in both roles on each host. Returns the scheduler's address."""
    scheduler = hosts[HOME].start_scheduler()
    workers = [
        host.start_worker(scheduler, f"host-{number}", "model=1 decode=1")
        for number, host in enumerate(hosts)
    ]
    wait_until_joined(workers)
    return scheduler


def run_with_cut(
    hosts: list[Host], scheduler: str, file: Path, output: Path, cut_after: int, **keys: object
) -> dict[str, Any]:
    """Pulls the cable of SHARING once that many rows are committed. Returns the report."""
    run = hosts[HOME].run(file, output, scheduler=scheduler, commit_seconds=0, **keys)
    wait_until(lambda: data.committed_rows(output) >= cut_after or not run.is_running, seconds=600)
    _ip(hosts[HOME], f"link set port{SHARING} down")
    note(f"{data.committed_rows(output):,} rows were committed at the cut")
    wait_until(lambda: not run.is_running, seconds=900)
    run.finish()
    return report_of(output)


def _ip(host: Host, command: str) -> None:
    _on(host, "ip", *command.split())


def _on(host: Host, *command: object) -> None:
    subprocess.run(list(map(str, [*host.prefix, *command])), check=True)
