"""Compiles the broker's core with mypyc, where a C compiler is at hand.

LEVERET_COMPILE=0 asks for the interpreted build. Editable installs never compile, so that no stale
extension hides a source file. LEVERET_BUILD_DIR names a directory in which to keep the generated C.
"""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import setup

COMPILED_PACKAGES = [
    "broker",
    "client/perf",
    "cluster/forwarding",
    "message",
    "protocols",
    "runtime",
    "storage",
]
# Protocols and msgspec structs cannot be compiled. What is off the hot path gains nothing.
INTERPRETED = (
    "broker/access/",
    "broker/definitions/parameters.py",
    "broker/definitions/plugin_state.py",
    "broker/definitions/policies.py",
    "broker/definitions/registry.py",
    "broker/endpoint.py",
    "broker/inspection/",
    "broker/options.py",
    "broker/patterns.py",
    "broker/records.py",
    "client/perf/template.py",
    "client/perf/topology.py",
    "client/perf/workload.py",
    "protocols/common/link.py",
    "protocols/mqtt/cluster/",
    "protocols/mqtt/plugin.py",
    "protocols/mqtt/records.py",
    "protocols/stomp/plugin.py",
    "runtime/host.py",
    "storage/catalog/",
    "storage/disk.py",
    "storage/repair/",
)
# Every message passes through these modules, whose many small functions are worth inlining.
INLINED = (
    "channel", "confirms", "connection", "consumers", "content", "counts", "delivery", "entry",
    "flow_control", "frames", "intake", "journal", "memory", "message", "message_codec", "outlet",
    "output_buffer", "properties", "publisher", "queue", "receipt", "router", "scan_cache", "sink",
    "sorted_entries", "store", "subqueue", "subscription", "topic", "tracker", "unacked",
    "updating", "writer",
)  # fmt: skip
UNOPTIMISED = """#ifdef __clang__
#define UNOPTIMISED __attribute__((optnone))
#else
#define UNOPTIMISED __attribute__((optimize("O0")))
#endif
"""


def can_compile(scratch: str) -> bool:
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    headers = sysconfig.get_path("include")
    command = [*compiler, "-I", headers, "-shared", "-o", f"{scratch}/probe.so", "-x", "c", "-"]
    try:
        return not subprocess.run(command, input=b"#include <Python.h>\n", check=False).returncode
    except OSError:
        return False


def extensions(scratch: str) -> list:
    building = {"bdist_wheel", "build_ext"} & set(sys.argv)
    if not building or os.environ.get("LEVERET_COMPILE") == "0":
        return []
    if not can_compile(scratch):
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
    arguments = ["--follow-imports=silent", f"--cache-dir={scratch}/mypy", *modules]
    generated = os.environ.get("LEVERET_BUILD_DIR") or f"{scratch}/c"
    built = mypycify(arguments, target_dir=generated, group_name="leveret.core", debug_level="0")
    for extension in built:
        extension.extra_compile_args = [
            *extension.extra_compile_args,
            "-Wno-error",  # A newer compiler's new warning must not fail an install.
            "-Wno-misleading-indentation",  # With GCC, it alone takes minutes on so long a file.
            *shlex.split(os.environ.get("CFLAGS", "")),  # Again, so that -O0 beats mypyc's -O3.
        ]
    for source in {source for extension in built for source in extension.sources}:
        if "__native" in source:
            mark_hot_and_cold(Path(source))
    return built


def mark_hot_and_cold(source: Path) -> None:
    """Top levels run once, and no coroutine runs for each message: sparing them saves minutes."""
    cold = re.compile(r"^\w.*(__top_level__|__mypyc_generator_helper__)\(.*\{$", re.MULTILINE)
    text = cold.sub(r"UNOPTIMISED \g<0>", source.read_text())
    hot = re.compile(
        rf"^(?!UNOPT)\w[^(\n]*CPyDef_(\w+___)?({'|'.join(INLINED)})___.*\{{$", re.MULTILINE
    )
    source.write_text(UNOPTIMISED + hot.sub(r"inline \g<0>", text))


# Nothing is built in the source tree: it may be read-only, and leftovers there would be packaged.
with tempfile.TemporaryDirectory(prefix="leveret-build-") as scratch:
    elsewhere = {"build": {"build_base": scratch}, "egg_info": {"egg_base": scratch}}
    setup(ext_modules=extensions(scratch), options={} if "sdist" in sys.argv else elsewhere)
