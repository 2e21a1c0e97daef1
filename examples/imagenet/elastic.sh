#!/usr/bin/env bash
# Hosts that come and go:  elastic.sh HOSTS_FILE RECIPE DATA [more flags]
# The file has a line such as node1:8 for each host, and may change at any time. All hosts must share this folder.
# The job starts once the hosts have MIN_WORKERS slots.
set -euo pipefail
HOSTS_FILE=$(realpath "$1") recipe=$2 data=$3
export HOSTS_FILE
# shellcheck disable=SC2016 # the launcher's own shell expands it
exec horovodrun -np "${MIN_WORKERS:-8}" --min-np "${MIN_WORKERS:-8}" --max-np "${MAX_WORKERS:-64}" \
    --host-discovery-script 'cat "$HOSTS_FILE"' --blacklist-cooldown-range 60 600 \
    "$(command -v python)" -m hvdtrain --recipe "$recipe" --data "$data" --output "runs/$recipe" "${@:4}"
