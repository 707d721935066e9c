#!/usr/bin/env bash
# Builds the oldest cluster that sessions support, for the tests marked `full`:
#   .venvs/ray24     Python 3.9, Ray 2.4.0 and TensorFlow 2.11, without ipykernel
#   .venvs/wheels39  wheels from which that cluster installs ipykernel with no network
set -euo pipefail
cd "$(dirname "$0")/.."

uv=$(command -v .venv/bin/uv || command -v uv)
venv=.venvs/ray24
wheels=.venvs/wheels39
stamp=$(cksum <"scripts/$(basename "$0")")
if [ "$(cat "$wheels/.built" 2>/dev/null)" = "$stamp" ] && "$venv/bin/python" -c '' 2>/dev/null; then
  exit 0
fi

# With none installed, uv downloads one.
python=3.9
for candidate in python3.9 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.9*/bin/python; do
  if "$candidate" -c '' 2>/dev/null; then
    python=$("$candidate" -c 'import sys; print(sys.executable)')
    break
  fi
done

rm -rf "$venv" "$wheels"
"$uv" venv --quiet --seed --python "$python" "$venv"
"$uv" pip install --quiet --compile-bytecode --python "$venv/bin/python" \
  'ray[air]==2.4.0' 'tensorflow==2.11.*' 'numpy<1.24' 'pandas<2' 'pyarrow<12' 'pydantic<2' \
  'setuptools<70'
# TensorFlow asks for an older one, but works with this; Ray 2.4's jobs work with no other.
"$uv" pip install --quiet --compile-bytecode --python "$venv/bin/python" --no-deps protobuf==3.20.3
"$venv/bin/python" -m pip download --quiet --disable-pip-version-check --only-binary :all: \
  --dest "$wheels" ipykernel matplotlib cloudpickle uv 'numpy<1.24'
echo "$stamp" >"$wheels/.built"
