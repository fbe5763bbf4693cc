"""Runs one target under atheris: `python -m fuzz.worker TARGET FOLDER [libFuzzer's options]`.

It goes on past an exception, and keeps the shortest input for each place that raised. libFuzzer
itself stops at a crash, a hang or too much memory, and keeps that input in the same folder.
"""

import importlib
import logging
import sys
import traceback
from pathlib import Path
from random import Random

import atheris


def keep_finding(folder, name, data, error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    kind = type(error).__name__
    path = folder / f"{name}-{kind}-{Path(place.filename).stem}-{place.lineno}"
    if not path.exists() or len(data) < path.stat().st_size:
        path.write_bytes(data)
        path.with_suffix(".txt").write_text("".join(traceback.format_exception(error)))


def main(name, folder, *options):
    with atheris.instrument_imports(include=["leveret"], enable_loader_override=False):
        target = importlib.import_module(f"fuzz.{name}")
    logging.disable()
    corpus, findings = Path(folder, "corpus", name), Path(folder, "findings")
    corpus.mkdir(parents=True, exist_ok=True)
    findings.mkdir(exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)

    def check(data):
        try:
            target.check(data)
        except Exception as error:
            keep_finding(findings, name, data, error)

    def mutate(data, size_max, seed):
        def mutate_bytes(some):
            return atheris.Mutate(some, min(len(some) + 64, size_max))

        return target.mutate(data, Random(seed), mutate_bytes)[:size_max]

    arguments = [sys.argv[0], str(corpus), f"-artifact_prefix={findings}/{name}-", *options]
    atheris.Setup(
        arguments, check, **{"custom_mutator": mutate} if hasattr(target, "mutate") else {}
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
