#!/usr/bin/env bash
# Runs `algoray run` or `algoray sweep` on a Ray cluster made of this job's nodes:
#   sbatch algoray.sbatch sweep all --submission my_optimizer
# Before its time is up the job writes checkpoints and queues itself again, until the work is done.
# algoray must be on the PATH, and --out and --data-dir on storage that all nodes share.
#SBATCH --job-name=algoray
#SBATCH --partition=CHANGE
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=a100:4
#SBATCH --exclusive
# All of each node's memory, which --exclusive alone does not give.
#SBATCH --mem=0
#SBATCH --time=48:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off RAY_worker_niceness=0
# There is no dashboard, which Ray Train would otherwise look for after each trial.
export RAY_API_SERVER_ADDRESS=no-dashboard://here
export no_proxy=${no_proxy:+$no_proxy,}127.0.0.1,localhost
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

# A job that has been queued again carries on, and must not overwrite its own work.
arguments=("$@")
if [[ ${SLURM_RESTART_COUNT:-0} != 0 && ($1 == run || $1 == sweep) ]]; then
  arguments=()
  for word; do
    [[ $word == --overwrite || $word == --resume ]] || arguments+=("$word")
  done
  arguments+=(--resume)
fi
if [[ "$*" == *--trial[=\ ]next* ]]; then
  echo "A job that is queued again must find its trial. Give --trial a number." >&2
  exit 2
fi

# This script runs on the first node, which becomes the head.
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head_ip=$(getent ahostsv4 "${hosts[0]}" | awk 'NR == 1 {print $1}')
address=$head_ip:6379

# Slurm ends a job by signalling all its processes, and Ray must outlive the last checkpoint.
# Ray is told of the GPUs, or it would take a node with a broken driver for one without any.
start_ray() {
  srun --nodes=1 --ntasks=1 --nodelist="$1" env --block-signal=TERM,USR1,USR2 \
    ray start --block "${@:2}" ${SLURM_GPUS_ON_NODE:+--num-gpus="$SLURM_GPUS_ON_NODE"} &
}
start_ray "${hosts[0]}" --head --node-ip-address="$head_ip" --port=6379 \
  --include-dashboard=false --disable-usage-stats
for _ in $(seq 60); do
  ray health-check --address="$address" 2>/dev/null && break
  sleep 2
done
for host in "${hosts[@]:1}"; do
  start_ray "$host" --address="$address"
done

# A trial is laid out on the nodes that have joined, so wait for all.
python - "$address" "${#hosts[@]}" <<'PYTHON'
import sys, time, ray
ray.init(address=sys.argv[1])
deadline = time.monotonic() + 600
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    if time.monotonic() > deadline:
        sys.exit("Not all nodes have joined after ten minutes.")
    time.sleep(2)
PYTHON

RAY_ADDRESS=$address algoray "${arguments[@]}" &
command=$! warned=false
trap 'warned=true; kill -TERM "$command"' USR1
trap 'kill -TERM "$command"' TERM
# A signal interrupts `wait`, so wait until the command has really ended.
while kill -0 "$command" 2>/dev/null; do
  wait "$command" || true
done
status=0
wait "$command" || status=$?
if $warned && ((status == 143)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
