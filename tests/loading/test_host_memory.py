"""What `inspect` and `load` say about memory, apart from the plan for GPUs."""

from pathlib import Path

import pytest
from helpers import GPTQ

import exlkit
from exlkit import BackendError
from exlkit.cli.main import main
from exlkit.loading import host_memory
from kernels_bench.shapes import SHAPES
from kernels_bench.synthetic import write_random_model


def test_the_tightest_of_the_machine_and_its_cgroups_counts(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    assert host_memory.available_bytes(tmp_path) is None
    write("proc/meminfo", "MemTotal:  9000 kB\nMemFree:  100 kB\nMemAvailable:    5000 kB\n")
    assert host_memory.available_bytes(tmp_path) == 5000 * 1024
    write("proc/self/cgroup", "0::/outer/inner\n")
    write("sys/fs/cgroup/outer/inner/memory.max", "max\n")
    write("sys/fs/cgroup/outer/memory.max", "3000\n")
    write("sys/fs/cgroup/outer/memory.stat", "inactive_anon 7\nanon 1000\nfile 1500\n")
    assert host_memory.available_bytes(tmp_path) == 2000
    write("proc/self/cgroup", "4:memory:/old/inner\n1:cpu:/outer\n0::/\n")
    write("sys/fs/cgroup/memory/old/inner/memory.limit_in_bytes", "9223372036854771712\n")
    write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "3000\n")
    write("sys/fs/cgroup/memory/old/memory.stat", "rss 7\ntotal_rss_huge 9\ntotal_rss 500\n")
    assert host_memory.available_bytes(tmp_path) == 2500
    assert host_memory.available_bytes() > 1 << 20


def test_load_refuses_before_it_swaps(monkeypatch, capsys, caplog):
    weight_bytes = exlkit.inspect(GPTQ).weight_bytes
    monkeypatch.setattr(host_memory, "available_bytes", lambda: weight_bytes - 1)
    assert main(["inspect", str(GPTQ)]) == 0
    assert "On cpu         no: the weights take" in capsys.readouterr().out
    with pytest.raises(BackendError, match=r"does not fit in this machine.*EXLKIT_ALLOW_SWAP=1"):
        exlkit.load(GPTQ)
    with monkeypatch.context() as patch:
        patch.setenv("EXLKIT_ALLOW_SWAP", "1")
        exlkit.load(GPTQ).close()

    monkeypatch.setattr(host_memory, "available_bytes", lambda: weight_bytes + 1)
    exlkit.load(GPTQ).close()
    assert "A full cache of" in caplog.text
    assert main(["inspect", str(GPTQ)]) == 0
    assert "but a full cache would not fit" in capsys.readouterr().out


@pytest.mark.parametrize("bits", [16, 8, 6, 4])
def test_the_memory_line_follows_cache_bits(bits, capsys):
    info = exlkit.inspect(GPTQ, cache_bits=bits, context=1024)
    planned = exlkit.inspect(GPTQ, cache_bits=bits, context=1024, gpu_split=[1]).gpu_plan[0]
    assert info.cache_bytes == planned.cache_bytes
    assert main(["inspect", str(GPTQ), "--cache-bits", str(bits)]) == 0
    assert f"MiB at {bits} bits" in capsys.readouterr().out


def test_a_budget_of_a_whole_card_gets_a_warning():
    (warning,) = exlkit.inspect(GPTQ, gpu_split=[24, 24]).warnings
    assert "A 24 GB card has less than 24 GiB to give" in warning
    assert exlkit.inspect(GPTQ, gpu_split=[23, 22.5]).warnings == []


def test_a_cache_larger_than_the_machine_only_warns(tmp_path, caplog):
    overcommit = Path("/proc/sys/vm/overcommit_memory")
    if not overcommit.exists() or overcommit.read_text().strip() == "2":
        pytest.skip("this system commits memory when it is mapped")
    shape = SHAPES["tiny"] | {"num_hidden_layers": 16, "num_key_value_heads": 4, "head_dim": 1024}
    write_random_model(tmp_path / "model", shape, "gptq")
    with exlkit.load(tmp_path / "model", backend="cpu", context=256, cache_tokens=2**23) as model:
        assert model.info.cache_bytes >= 2 << 40
        assert len(model.generate([5], max_tokens=2, ignore_eos=True).token_ids) == 2
    assert "A full cache" in caplog.text


def test_inspect_says_that_the_cpu_has_no_4_bit_cache(capsys):
    assert main(["inspect", str(GPTQ), "--cache-bits", "4"]) == 0
    assert "no: its cache has 16 or 8 bits, not 4" in capsys.readouterr().out
