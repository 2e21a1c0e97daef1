#!/usr/bin/env bash
# Installs the committed or built package in a new environment outside the checkout, and runs the main job there.
#   install-from-scratch.sh wheel|git
# PYTHON chooses the interpreter, and CONSTRAINTS a file of other versions.
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/a folder" && cd "$scratch/a folder"
unset PYTHONPATH
"${PYTHON:-python3}" -m venv venv
# shellcheck disable=SC1091
. venv/bin/activate

if [ "$1" = wheel ]; then
    mkdir source && cp -r "$checkout"/{hvdtrain,pyproject.toml,setup.py,README.md,LICENSE} source
    pip wheel --quiet --no-deps --wheel-dir . ./source && rm -r source
    package=$(echo ./hvdtrain-*.whl)
else
    package=git+file://$checkout
fi
pip install --quiet --no-compile --constraint "${CONSTRAINTS:-$checkout/constraints.txt}" "$package"
hvdtrain install-horovod
hvdtrain doctor
timeout 600 horovodrun -np 2 python -m hvdtrain --output demo
grep -q '"finished"' demo/status.json

# These two need files that are not Python's.
hvdtrain --recipe torchvision-v1 --arch small_cnn --max-steps 1 --output recipe
hvdtrain report demo recipe
grep -q '<svg\|<img' report.html
echo "The $1 install works."
