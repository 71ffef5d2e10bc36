"""What the CPU backend learns about the machine."""

import subprocess
import sys

import pytest
from helpers import GPTQ

import exlkit
from exlkit.backends.cpu.machine import default_threads

V1_GROUPS = "5:cpuset:/other\n4:cpu,cpuacct:/slice/service\n0::/slice/service\n"


def v1_quota(group, microseconds):
    return {f"cpu/{group}/cpu.cfs_quota_us": microseconds, f"cpu/{group}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("own_groups", "limits", "threads"),
    [
        ("", {}, 4),
        ("0::/\n", {"cpu.max": "150000 100000"}, 2),
        ("0::/a/b\n", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/café\n", {"café/cpu.max": "100000 100000"}, 1),
        (V1_GROUPS, v1_quota(".", -1) | v1_quota("slice/service", 200000), 2),
        (V1_GROUPS, v1_quota("slice", 300000) | v1_quota("other", 100000), 3),
        # A container may see the host's name for its group, and have that group as its root.
        (V1_GROUPS, v1_quota(".", 200000), 2),
    ],
)
def test_threads_follow_cores_and_quota(own_groups, limits, threads, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    files["proc/self/cgroup"] = own_groups
    for cpu in range(8):
        name = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        files[name] = f"{cpu % 4},{cpu % 4 + 4}"
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}")
    assert default_threads(tmp_path) == threads


def test_threads_are_physical_cores_without_affinity_masks(monkeypatch):
    monkeypatch.delattr("os.sched_getaffinity", raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 12 if logical else 6)
    assert default_threads() == 6


@pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's limit on address space.")
def test_threads_that_cannot_start_give_a_clear_error():
    # The limit leaves no room for a thousand stacks.
    program = """
import resource, psutil
from exlkit.backends.cpu.machine import start_runtime
start_runtime(1)
limit = psutil.Process().memory_info().vms + (64 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
start_runtime(1000)
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "BackendError: The system would not start 1000 threads" in process.stderr


@pytest.mark.parametrize(
    ("binding", "threads", "warning"),
    [
        ("true", None, "OMP_PROC_BIND is set"),
        ("true", 1, None),
        ("FALSE", None, None),
        ("false", 2, "threads is 2, and this process may use only 1"),
    ],
)
def test_threads_that_are_held_to_one_cpu_are_warned_of(
    binding, threads, warning, monkeypatch, caplog
):
    pytest.importorskip("torch")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)
    monkeypatch.setenv("OMP_PROC_BIND", binding)
    exlkit.load(GPTQ, threads=threads, draft_model=GPTQ).close()
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [warning in message for message in warnings] == ([True] if warning else [])


@pytest.mark.parametrize("threads", [2, 3])
def test_threads_beyond_a_container_s_quota_are_warned_of(threads, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(24), raising=False)
    monkeypatch.setattr("exlkit.backends.cpu.machine.own_groups", lambda *_: [tmp_path])
    (tmp_path / "cpu.max").write_text("200000 100000")
    exlkit.load(GPTQ, threads=threads).close()
    assert ("may use only 2 of the CPUs" in caplog.text) == (threads == 3)
