"""Fuzz Leveret's readers, one after the other. See fuzz/README.md."""

import argparse
import importlib
import os
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

from fuzz import TARGETS

_OPTIONS = ["-max_len=8192", "-timeout=120", "-rss_limit_mb=1024", "-print_final_stats=1"]


def fuzz(target, seconds, folder):
    """False if libFuzzer stopped early."""
    command = [sys.executable, "-m", "fuzz.worker", target, folder, f"-max_total_time={seconds}"]
    log_path = folder / f"{target}.log"
    began, cpu_before = time.monotonic(), _cpu_seconds()
    with log_path.open("w") as log:
        worker = subprocess.run([*command, *_OPTIONS], stderr=log, check=False)
    log = log_path.read_text(errors="replace")
    executions = _last_number(r"number_of_executed_units: (\d+)", log)
    replayed = _last_number(r"#(\d+)\s+INITED", log) or executions
    edges = _last_number(r"cov: (\d+)", log)
    print(
        f"{target}: {time.monotonic() - began:.0f} s, {_cpu_seconds() - cpu_before:.0f} s of CPU,"
        f" {executions} executions ({replayed} of the corpus), {edges} edges"
        + (f"; stopped early, see {log_path}" if worker.returncode else ""),
        flush=True,
    )
    return not worker.returncode


def replay(finding):
    target = finding.name.partition("-")[0]
    script = f"import sys, fuzz.{target} as target; target.check(sys.stdin.buffer.read())"
    run = subprocess.run([sys.executable, "-c", script], input=finding.read_bytes(), check=False)
    print("It fails." if run.returncode else "It passes.")
    return run.returncode


def _cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _last_number(pattern, log):
    return int([0, *re.findall(pattern, log)][-1])


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--target", action="append", choices=TARGETS, help="default: all")
    parser.add_argument("--seconds", type=int, default=600, help="for each target (default: 600)")
    parser.add_argument("--folder", type=Path, default="build/fuzz", help="for corpus and findings")
    parser.add_argument("--native", action="store_true", help="for a build with clang's coverage")
    parser.add_argument("--replay", type=Path, metavar="FINDING", help="run one finding again")
    options = parser.parse_args()
    if options.native:  # The extension's calls to libFuzzer must resolve when it is loaded.
        atheris = importlib.import_module("atheris")
        os.environ["LD_PRELOAD"] = f"{atheris.path()}/ubsan_with_fuzzer.so"
    if options.replay:
        return replay(options.replay)
    options.folder.mkdir(parents=True, exist_ok=True)
    finished = [
        fuzz(target, options.seconds, options.folder) for target in options.target or TARGETS
    ]
    findings = sorted(path for path in options.folder.glob("findings/*") if not path.suffix)
    for finding in findings:
        print(f"Found: {finding}")
    return 0 if all(finished) and not findings else 1


if __name__ == "__main__":
    sys.exit(main())
