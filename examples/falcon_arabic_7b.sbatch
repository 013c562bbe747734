#!/bin/bash
# Falcon-Arabic 7B on 32 nodes of 8 H100s. The job requeues itself until the run is finished: see docs/cluster.md.
#
#   sbatch examples/falcon_arabic_7b.sbatch [key.path=value ...]
#
#SBATCH --job-name=falcon-arabic-7b
#SBATCH --nodes=32
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

: "${RECIPE:=examples/falcon_arabic_7b.yaml}"
: "${OUT:=runs/falcon-arabic-7b}"  # on a file system that all nodes share
: "${RANKS_PER_NODE:=8}"
: "${SAVE_MINUTES:=15}"            # kept back from the job's time for start-up, one step and a save
: "${SRUN_OPTIONS:=}"              # with pyxis: --container-image=... --container-mounts=... --container-workdir=...

export PYTORCH_ALLOC_CONF=expandable_segments:True
export CUDA_DEVICE_MAX_CONNECTIONS=1  # Megatron's advice for tensor parallelism: kernels start in the order given
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=$((60 * SAVE_MINUTES))  # or torchrun kills a save 30 s after SIGTERM

requeue() {
  echo "Requeueing: $1"
  scontrol requeue "$SLURM_JOB_ID"
  exit
}
trap 'requeue "the time ran out outside training"' USR1

began=$(date +%s)
ends=$(date +%s -d "$(SLURM_TIME_FORMAT=standard squeue -h -j "$SLURM_JOB_ID" -o %e)")
minutes=$(((ends - began) / 60 - SAVE_MINUTES))
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
result=$(mktemp)

# In the background, because bash runs a trap only between commands.
# shellcheck disable=SC2086
srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_ON_NODE" $SRUN_OPTIONS \
  torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$RANKS_PER_NODE" --max-restarts 5 \
  --rdzv-backend c10d --rdzv-endpoint "$first_node:29400" --rdzv-id "$SLURM_JOB_ID" \
  -m megatron_ara run "$RECIPE" --json "out=$OUT" "time_limit_minutes=$minutes" "$@" | tee "$result" &
wait

if grep -q '"finished":true' "$result"; then
  exit 0
fi
if [[ -n $(find "$OUT"/*/checkpoints/step-*/manifest.json -newermt "@$began" 2>/dev/null) ]]; then
  requeue "the run is not finished"
fi
echo "Not requeueing: this job saved no checkpoint, so the next would fail in the same way" >&2
exit 1
