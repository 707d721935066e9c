#!/usr/bin/env bash
# Installs the package in an environment of its own, and registers its kernel for this user.
# See docs/hosted-notebooks.md.
set -euo pipefail

environment=${ENVIRONMENT:-$HOME/.glue-ray}
package=${PACKAGE:-$(cd "$(dirname "$0")/.." && pwd)[tensorflow]}

[ -x "$environment/bin/python" ] || "${PYTHON:-python3}" -m venv "$environment"
"$environment/bin/python" -m pip install --quiet --upgrade "$package"
"$environment/bin/glue-ray" install-kernel
"$environment/bin/glue-ray" doctor
