"""The llama-bench program of llama.cpp or ik_llama.cpp, on a model's twin."""

import json
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from exlkit.util.errors import ExlkitError, short_repr
from kernels_bench.suite import Case

_ATTENTION_FLAGS = {"-fa", "--flash-attn"}
_GPU_LAYER_FLAGS = {"-ngl", "--n-gpu-layers"}
_CACHE_FLAGS = {"-ctk", "--cache-type-k", "-ctv", "--cache-type-v"}
# llama.cpp's cache type for each width below 16 bits. They need heads of a multiple of 32.
# q5_1 would be nearer to 6 bits, but ik_llama.cpp's flash attention aborts on it.
_CACHE_TYPES = {8: "q8_0", 6: "q8_0", 4: "q4_0"}
# These say what is measured, which the suite decides for both sides.
_SUITE_FLAGS = {
    *("-m", "--model", "-hf", "-hfr", "--hf-repo", "-o", "--output", "-t", "--threads"),
    *("-p", "--n-prompt", "-n", "--n-gen", "-d", "--n-depth", "-pg", "-gp", "-r", "--repetitions"),
}


class Program:
    """A llama-bench executable, and the flags that the user has for it."""

    def __init__(self, path: str, flags: str | None) -> None:
        executable = shutil.which(path)
        if executable is None:
            raise ExlkitError(f"--llama-bench is {path}, which is not a program that can run.")
        self.executable = executable
        self._flags = _split_flags(flags or "")
        usage = self.call(["--help"]).stdout
        # Only ik_llama.cpp has -gp, which it offers in the place of -d.
        self.is_ik = " -gp " in usage
        default = re.search(r"--threads .*default: \{?(\d+)", usage)
        self._default_threads = int(default[1]) if default else None

    def settings_to_try(
        self, *, on_cpu: bool, threads: int, cache_bits: int, head_dim: int
    ) -> list[list[str]]:
        """Return the flags of each setting that may be the fastest, given how exlkit runs."""
        flags = list(self._flags)
        if on_cpu and _GPU_LAYER_FLAGS.isdisjoint(flags):
            flags += ["-ngl", "0"]
        settings = [flags]
        if _ATTENTION_FLAGS.isdisjoint(flags):
            settings = [[*flags, "-fa", "1"], [*flags, "-fa", "0"]]
            cache_type = _CACHE_TYPES.get(cache_bits)
            if cache_type and head_dim % 32 == 0 and _CACHE_FLAGS.isdisjoint(flags):
                # Quantised values need flash attention.
                settings.append([*flags, "-fa", "1", "-ctk", cache_type, "-ctv", cache_type])
        # llama.cpp's default leaves out efficiency cores, for which its other threads would wait.
        if self._default_threads and self._default_threads < threads:
            settings += [[*setting, "-t", str(self._default_threads)] for setting in settings]
        return settings

    def call(self, arguments: Sequence[object]) -> subprocess.CompletedProcess[str]:
        command = [self.executable, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, errors="replace")


class LlamaBench:
    """llama-bench at one choice of flags. Each run is a new process, which warms itself up."""

    def __init__(
        self, program: Program, flags: Sequence[str], file: Path, type_name: str, weight_bytes: int
    ) -> None:
        engine = "ik_llama.cpp" if program.is_ik else "llama.cpp"
        self.name = f"{engine} {type_name}"
        self.version = "unknown"  # until it has run
        self.settings = shlex.join(flags)
        self.weight_bytes: int | None = weight_bytes
        self._program = program
        self._flags = flags
        self._file = file

    def run(self, case: Case, threads: int) -> float:
        thread_flags = [] if "-t" in self._flags else ["-t", threads]
        arguments = ["-m", self._file, *self._test_flags(case), *thread_flags, "-r", 1]
        process = self._program.call([*arguments, "-o", "json", *self._flags])
        try:
            # ik_llama.cpp prints notices before its JSON. A list in a flag gives several rows.
            start = process.stdout.index("[\n") if self._program.is_ik else 0
            rows, _ = json.JSONDecoder().raw_decode(process.stdout[start:].lstrip())
            self.version = str(rows[0]["build_commit"])
            return max(float(row["avg_ts"]) for row in rows)
        except (ValueError, LookupError, TypeError):
            raise ExlkitError(
                f"{self._program.executable} {self.settings} gave no result for {case.name} "
                f"(status {process.returncode}): {process.stderr.strip()[-300:]}"
            ) from None

    def close(self) -> None:
        """Do nothing, since no process outlives a run."""

    def _test_flags(self, case: Case) -> list[object]:
        if not case.depth:
            return ["-p", case.prompt, "-n", case.generate]
        if not self._program.is_ik:
            return ["-p", case.prompt, "-n", case.generate, "-d", case.depth]
        if case.prompt:
            raise ExlkitError(
                f"ik_llama.cpp cannot time a prompt at a depth, as in {case.name}. "
                "Measure depths in a run of their own, with -p 0."
            )
        return ["-p", 0, "-n", 0, "-gp", f"{case.depth},{case.generate}"]


def _split_flags(text: str) -> list[str]:
    try:
        flags = shlex.split(text)
    except ValueError as error:
        raise ExlkitError(f"--llama-bench-flags is {short_repr(text)}: {error}.") from None
    # llama-bench takes an underscore in a long flag for a hyphen.
    flags = [flag.replace("_", "-") if flag.startswith("--") else flag for flag in flags]
    for flag in flags:
        if flag in _SUITE_FLAGS:
            raise ExlkitError(
                f"--llama-bench-flags holds {flag}, which exlkit sets so that both sides run the "
                "same test. Leave it out."
            )
    return flags
