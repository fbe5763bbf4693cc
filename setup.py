"""Compiles the broker's core with mypyc, where a C compiler is at hand.

LEVERET_COMPILE=0 asks for the interpreted build. Editable installs never compile, so that no stale
extension hides a source file.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import setup

COMPILED_PACKAGES = [
    "amqp",
    "broker",
    "cluster/traffic",
    "message",
    "mqtt",
    "runtime",
    "stomp",
    "storage",
    "wire",
]
# Protocols and msgspec structs cannot be compiled. What is off the hot path gains nothing.
INTERPRETED = (
    "amqp/client.py",
    "amqp/link.py",
    "broker/access/",
    "broker/endpoint.py",
    "broker/inspection/",
    "broker/options.py",
    "broker/parameters.py",
    "broker/patterns.py",
    "broker/policies.py",
    "broker/records.py",
    "broker/registry.py",
    "broker/state.py",
    "mqtt/cluster/",
    "mqtt/plugin.py",
    "mqtt/records.py",
    "runtime/host.py",
    "stomp/plugin.py",
    "storage/catalog.py",
    "storage/disk.py",
    "storage/rows.py",
    "wire/link.py",
)
UNOPTIMISED = """#ifdef __clang__
#define UNOPTIMISED __attribute__((optnone))
#else
#define UNOPTIMISED __attribute__((optimize("O0")))
#endif
"""


def can_compile() -> bool:
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    command = [*compiler, "-I", sysconfig.get_path("include"), "-fsyntax-only", "-x", "c", "-"]
    try:
        return not subprocess.run(command, input=b"#include <Python.h>\n", check=False).returncode
    except OSError:
        return False


def extensions() -> list:
    building = {"bdist_wheel", "build", "build_ext", "install"} & set(sys.argv)
    if not building or os.environ.get("LEVERET_COMPILE") == "0":
        return []
    if not can_compile():
        print("No C compiler or no Python headers: Leveret will be interpreted.", file=sys.stderr)
        return []
    from mypyc.build import mypycify

    root = Path("src/leveret")
    modules = [
        str(path)
        for package in COMPILED_PACKAGES
        for path in sorted((root / package).rglob("*.py"))
        if path.name != "__init__.py"
        and not path.relative_to(root).as_posix().startswith(INTERPRETED)
    ]
    # The rest of the package is read for its types only, and its dependencies are not installed.
    arguments = ["--follow-imports=silent", *modules]
    built = mypycify(arguments, group_name="leveret.core", debug_level="0")
    for extension in built:  # With GCC, this warning alone takes minutes on so long a file.
        extension.extra_compile_args = [
            *extension.extra_compile_args,
            "-Wno-misleading-indentation",
        ]
    for source in {source for extension in built for source in extension.sources}:
        if "__native" in source:
            spare_cold_code(Path(source))
    return built


def spare_cold_code(source: Path) -> None:
    """Saves the compiler time: top levels run once, and no coroutine runs for each message."""
    cold = re.compile(r"^\w.*(__top_level__|__mypyc_generator_helper__)\(.*\{$", re.MULTILINE)
    source.write_text(UNOPTIMISED + cold.sub(r"UNOPTIMISED \g<0>", source.read_text()))


# What an earlier build left there would be packaged too, compiled or not.
for stale in Path("build").glob("lib*"):
    shutil.rmtree(stale)

setup(ext_modules=extensions())
