#!/usr/bin/env bash
# Runs one algoray command on a Ray cluster made of this job's nodes:
#   sbatch algoray.sbatch sweep all --submission my_optimizer --resume
# algoray must be on the PATH, and --out and --data-dir on storage that all nodes share.
#SBATCH --job-name=algoray
#SBATCH --partition=CHANGE
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=a100:4
#SBATCH --exclusive
#SBATCH --time=48:00:00
# Five minutes before the end, algoray is told to checkpoint.
#SBATCH --signal=B:TERM@300
set -euo pipefail

export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off RAY_worker_niceness=0
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

# This script runs on the first node, which becomes the head.
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head_ip=$(getent ahostsv4 "${hosts[0]}" | awk 'NR == 1 {print $1}')
address=$head_ip:6379

srun --nodes=1 --ntasks=1 --nodelist="${hosts[0]}" \
  ray start --block --head --node-ip-address="$head_ip" --port=6379 \
  --include-dashboard=false --disable-usage-stats &
for _ in $(seq 60); do
  ray health-check --address="$address" 2>/dev/null && break
  sleep 2
done
for host in "${hosts[@]:1}"; do
  srun --nodes=1 --ntasks=1 --nodelist="$host" ray start --block --address="$address" &
done

# A sweep counts the nodes once, so all must have joined.
python - "$address" "${#hosts[@]}" <<'PYTHON'
import sys, time, ray
ray.init(address=sys.argv[1])
deadline = time.monotonic() + 600
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    if time.monotonic() > deadline:
        sys.exit("Not all nodes have joined after ten minutes.")
    time.sleep(2)
PYTHON

RAY_ADDRESS=$address exec algoray "$@"
