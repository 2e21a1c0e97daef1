#!/usr/bin/env bash
# From an activated environment:  sbatch slurm.sbatch RECIPE DATA [more flags]
# DATA is a folder, or an address such as s3://bucket/imagenet.
# The job queues itself again when it is preempted, stalls, or is five minutes from its time limit, and then resumes.
#SBATCH --job-name=hvdtrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
# A GPU trains on 2,500 images/s and a core decodes 300 to 400, so take all the cores that the node has for each GPU.
#SBATCH --cpus-per-task=12
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=USR1@300
#SBATCH --open-mode=append
set -u
recipe=$1 data=$2
# A bucket's data is cached on each node's own disk, and not in a shared home.
[[ $data == *://* ]] && export HVDTRAIN_CACHE=${HVDTRAIN_CACHE:-${TMPDIR:-/tmp}/hvdtrain-$UID}
trap : TERM # outlive the workers, which save first

# NCCL must reach all of a node's GPUs from every worker. hvdtrain itself puts each worker's loaders near its GPU.
srun --mpi=pmix --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --gpu-bind=none --cpu-bind=none \
    python -m hvdtrain --recipe "$recipe" --data "$data" --output "runs/$recipe" "${@:3}"
code=$?

# 143 is a stop with a checkpoint, and 138 the warning's signal before training had begun.
# 75 is a stall, which is tried again a few times only: a dead mount does not heal by that.
# srun reports the code of the worker that it had to kill, so the status is asked too.
stalled=
if [[ $code == 75 ]] || { [[ $code -gt 2 ]] && grep -qs '"exit_code": 75' "runs/$recipe/status.json"; }; then
    [[ ${SLURM_RESTART_COUNT:-0} -lt 20 ]] && stalled=1
fi
# A job that is no longer RUNNING has been cancelled, or Slurm is requeueing it already.
if [[ $code == 143 || $code == 138 || $stalled ]] &&
    [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
