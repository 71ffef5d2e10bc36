#!/bin/sh
# Builds the sdist and a wheel from it, installs that alone, and uses it outside the checkout.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git -C "$checkout" ls-files -co --exclude-standard -z | tar -C "$checkout" --null -T - -cf source.tar
mkdir source && tar -C source -xf source.tar
"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet build
env/bin/python -m build --outdir dist source > build.log 2>&1 || { cat build.log; exit 1; }
env/bin/pip install --quiet dist/*.whl

model=$checkout/tests/data/checkpoints/tiny-llama-exl2
env/bin/exlkit generate -m "$model" -n 8 --choices works "Hello" | grep -x works
env/bin/exlkit bench --shape tiny -p 16 -n 8 -r 2 | grep tg8
env/bin/exlkit serve 2>&1 | grep -F 'pip install ".[server]"'
test -f env/lib/python*/site-packages/exlkit/py.typed
echo "The wheel works."
