#!/usr/bin/env bash
# `kit` gathers what a machine with torch, a CUDA toolkit and no network lacks. `check` uses it there.
set -euo pipefail
cd "$(dirname "$0")/.."
kit=gpu-kit
tools=(pytest pytest-timeout pytest-xdist hypothesis huggingface_hub)

if [ "$1" = kit ]; then
    mapfile -t needed < <(python -c '
import tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
extras = project["optional-dependencies"]
print(*project["dependencies"], *extras["imagecodecs"], *extras["torchcodec"], sep="\n")' | grep -vE '^torch(vision)?>')
    download=(python -m pip download --quiet --only-binary :all: --python-version "${KIT_PYTHON:-3.12}" --dest "$kit")
    "${download[@]}" "${needed[@]}" "${tools[@]}"
    cp "$(python -c 'from hvdtrain.install import source; print(source.download())')" $kit
    exit
fi

# A new environment that also sees the present one's packages, torch among them.
outer=$("${PYTHON:-python3}" -c 'import site; print(*site.getsitepackages(), sep="\n")')
"${PYTHON:-python3}" -m venv .venv-gpu
export PATH="$PWD/.venv-gpu/bin:$PATH"
echo "$outer" >"$(python -c 'import site; print(site.getsitepackages()[0])')/outer.pth"
install=(python -m pip install --quiet --no-index --find-links "$kit")
"${install[@]}" --upgrade setuptools
"${install[@]}" --no-build-isolation --editable ".[imagecodecs,torchcodec]" "${tools[@]}"
# Compiling for this GPU alone saves minutes.
HOROVOD_BUILD_CUDA_CC_LIST=$(python -c 'import torch; print("%d%d" % torch.cuda.get_device_capability())' 2>/dev/null) || {
    echo "torch finds no GPU." >&2
    [ "${REHEARSE:-}" ] || exit 1
}
export HOROVOD_BUILD_CUDA_CC_LIST=${HOROVOD_BUILD_CUDA_CC_LIST:-90}
# The benchmark's models compile while Horovod does and the tests run, since nothing is timed until then.
python -m benchmarks.gpu "$2" --only-compile --seconds 240 &
compiling=$!
hvdtrain install-horovod --gpu --force --sdist $kit/horovod-*.tar.gz
mapfile -t files < <(grep -rlE 'mark.gpu|DEVICES\)' tests --include 'test_*.py')  # the others import extras
# What is left of ten minutes is shared out, so that neither a hang nor a failure costs the other results.
failed=0
timeout 170 python -m pytest -m gpu --numprocesses auto --maxprocesses 8 --timeout 160 "${files[@]}" || failed=1
wait $compiling || failed=1
python -m benchmarks.gpu "$2" --seconds "${BENCH_SECONDS:-$((590 - SECONDS))}" || failed=1
exit $failed
