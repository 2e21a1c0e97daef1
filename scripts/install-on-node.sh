#!/usr/bin/env bash
# Rehearses a cluster's node: installs a wheel of `install-horovod --wheel` into a second environment that has no
# compiler on its PATH, and runs the demo there on 2 workers.
#   install-on-node.sh [DIR]
# Without DIR, the `python` on the PATH makes the wheel. That compiles nothing if it has built Horovod before.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
wheels=$(realpath "${1:-$scratch/the wheels}")
cd "$scratch"
[ $# = 1 ] || python -m hvdtrain install-horovod --wheel "$wheels"

# The node borrows every package except Horovod through links, which saves copying gigabytes of torch.
packages_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("platlib"))'; }
python -m venv --without-pip node
find "$(packages_of python)" -mindepth 1 -maxdepth 1 ! -name 'horovod*' \
    -exec ln -s -t "$(packages_of node/bin/python)" {} +

mkdir tools
for tool in sh bash env ssh mpirun orted prterun; do
    if found=$(command -v $tool); then ln -s "$found" tools/; fi
done
on_node() { timeout 600 env -u CC -u CXX PATH="$scratch/node/bin:$scratch/tools" HVDTRAIN_CACHE="$scratch/cache" "$@"; }

on_node python -c 'import importlib.util; assert importlib.util.find_spec("horovod") is None, "Horovod is there already"'
on_node python -m hvdtrain install-horovod --from "$wheels"
on_node horovodrun -np 2 python -m hvdtrain --output demo
grep -q '"finished"' demo/status.json
grep -q '"world_size": 2' demo/metrics.jsonl
echo "The wheel installs and trains on a node without a compiler."
