"""The memory limit, from copies of what the kernel shows under systemd and in containers."""

import pytest

from leveret.server.memory.cgroups import memory_limit

MIB = 1 << 20
UNLIMITED_V1 = 9223372036854771712
SERVICE = "/system.slice/leveret.service"


@pytest.fixture
def limit_of(tmp_path):
    """Lay out cgroup files and read the limit. A mount is its root, folder, type and options."""

    def limit(cgroup, mounts, files):
        top = tmp_path / "sys fs"
        for name, value in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{value}\n")
        escaped = str(top).replace(" ", r"\040")
        lines = [
            f"38 29 0:34 {root} {escaped}/{folder} rw shared:9 - {kind} {kind} {options}\n"
            for root, folder, kind, options in [("/", "", "tmpfs", "rw"), *mounts]
        ]
        (tmp_path / "mountinfo").write_text("".join(lines))
        (tmp_path / "cgroup").write_text(cgroup)
        return memory_limit(tmp_path)

    return limit


@pytest.mark.parametrize("name", ["memory.max", "memory.high"])
@pytest.mark.parametrize("folder", ["", "/system.slice", SERVICE])
def test_version_2_takes_the_lowest_limit_on_the_way_to_the_root(limit_of, folder, name):
    files = {
        f"v2{SERVICE}/memory.max": 900 * MIB,
        f"v2{SERVICE}/memory.high": "max",
        "v2/system.slice/other.service/memory.max": MIB,
        f"v2{folder}/{name}": 300 * MIB,
    }
    assert limit_of(f"0::{SERVICE}\n", [("/", "v2", "cgroup2", "rw")], files) == 300 * MIB


@pytest.mark.parametrize("folder", ["/system.slice", SERVICE])
def test_version_1_beside_an_empty_version_2(limit_of, folder):
    cgroup = f"5:cpu,cpuacct:/other\n4:memory:{SERVICE}\n1:name=systemd:/\n0::/\n"
    mounts = [
        ("/", "cpu", "cgroup", "rw,cpu,cpuacct"),
        ("/", "memory", "cgroup", "rw,memory"),
        ("/", "unified", "cgroup2", "rw"),
    ]
    files = {
        "memory/memory.limit_in_bytes": UNLIMITED_V1,
        "memory/other/memory.limit_in_bytes": MIB,
        f"memory{folder}/memory.limit_in_bytes": 300 * MIB,
    }
    assert limit_of(cgroup, mounts, files) == 300 * MIB


@pytest.mark.parametrize(("own", "inherited"), [(300, 300), (900, 300)])
def test_a_container_that_sees_only_its_own_cgroup_of_version_1(limit_of, own, inherited):
    files = {
        "memory/memory.limit_in_bytes": own * MIB,
        "memory/memory.stat": f"cache 0\nhierarchical_memory_limit {inherited * MIB}",
    }
    mounts = [("/pods/a:b", "memory", "cgroup", "rw,memory")]
    assert limit_of("4:memory:/pods/a:b\n", mounts, files) == 300 * MIB


def test_there_may_be_no_limit(limit_of, tmp_path):
    assert limit_of("0::/\n", [("/", "v2", "cgroup2", "rw")], {"v2/memory.max": "max"}) is None
    assert memory_limit(tmp_path / "no procfs") is None
