#!/bin/sh
# Installs the cuda extra into a new environment, and builds exllamav2's kernels as a first load
# would. It needs no GPU, but downloads about 3 GB and compiles for a long time.
set -eu
cd "$(dirname "$0")/.."
work="$PWD/build/cuda-check"

"${PYTHON:-python3}" -m venv "$work/venv"
"$work/venv/bin/python" -m pip install --quiet --no-compile ".[cuda]"

export TORCH_EXTENSIONS_DIR="$work/extensions"
export TORCH_CUDA_ARCH_LIST="${TORCH_CUDA_ARCH_LIST:-8.6}"
load() {
  "$work/venv/bin/python" -c "
import logging, torch
from exlkit.backends.exllama.library import build_and_import
logging.basicConfig(format='%(name)s: %(message)s')
build_and_import(torch)
print(f'Imported the kernels with torch {torch.__version__}, CUDA {torch.version.cuda}')"
}

load
# An old lock file must not be taken for a dead build, and nothing may be compiled again.
lock="$TORCH_EXTENSIONS_DIR/exllamav2_ext/lock"
[ ! -e "$lock" ] || touch -d "1 hour ago" "$lock"
touch "$work/built"
load >"$work/second-load.txt" 2>&1
if grep "^exlkit" "$work/second-load.txt"; then
  echo "The second load complained" >&2
  exit 1
fi
if find "$TORCH_EXTENSIONS_DIR" -name "*.so" -newer "$work/built" | grep .; then
  echo "The second load built the kernels again" >&2
  exit 1
fi
echo "The second load neither built nor complained"
