#!/bin/bash
# A training job that starts a daemon on each of its nodes. It does not need root:
#
#   sbatch train.sbatch train.py [ARGUMENTS]
#
# If the nodes already run perfd, a job needs only PERFD_RUN, `cpus` and the last srun.
#
# It starts one rank for each GPU, unless you set RANKS_PER_NODE.
# While the job runs, it lists its daemons in $TARGETS_FOLDER, or in ~/perfd-targets. Add this to a
# Prometheus that can read that folder:
#
#   - job_name: perfd
#     scrape_interval: 15s
#     file_sd_configs: [{ files: [/home/USER/perfd-targets/*.yaml] }]
#
# The dashboards show each daemon as a node, named by host and port. If Slurm confines GPUs, a daemon
# sees only those of its job.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
# A node's one task is torchrun with all of its ranks and their loaders: here, 4 CPUs for each GPU.
# Without this request, they would share one CPU. Change it with `sbatch --cpus-per-task`.
#SBATCH --cpus-per-task=32
set -u

export PERFD_RUN=$SLURM_JOB_NAME-$SLURM_JOB_ID # a requeued job keeps this name
port=$((20000 + SLURM_JOB_ID % 5000))          # jobs may share a node
export PERFD_URL=http://127.0.0.1:$port
cpus=--cpus-per-task=$SLURM_CPUS_PER_TASK      # Slurm 22.05 and 23.02 do not pass it on to srun
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# After a cancel, the daemons stay for a last scrape. Slurm kills them after KillWait (30 s).
# A trainer that needs over 10 s to stop may miss that scrape, which raises PerfdRunDown. A daemon
# that runs outside the job has no such limit.
srun --overlap "$cpus" perfd serve --listen "0.0.0.0:$port" --linger 25 --max-memory 512Mi &

# Prometheus finds the daemons through file_sd_configs on this folder.
targets=${TARGETS_FOLDER:-$HOME/perfd-targets}/$SLURM_JOB_ID.yaml
mkdir -p "${targets%/*}"
trap 'scancel --signal=TERM "$SLURM_JOB_ID"; wait; rm -f "$targets"' EXIT # it ends the daemons
printf -- "- targets: ['%s:$port']\n" "${nodes[@]}" >"$targets"

# `perfd run` starts a private daemon if it finds none, so wait until each node's is listening.
srun --overlap timeout 60 bash -c "until : </dev/tcp/127.0.0.1/$port; do sleep 1; done 2>/dev/null"

# `perfd run` tells the daemon of a cancel or a failure. Slurm signals torchrun by itself.
srun --overlap "$cpus" perfd run --no-forward-signals -- \
  torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
  --rdzv-backend c10d --rdzv-endpoint "${nodes[0]}:$((port + 5000))" --rdzv-id "$SLURM_JOB_ID" "$@"
status=$?

# Wait until Prometheus has scraped how the run ended. A run that disappears raises an alert.
# With the daemons' --linger, the job stays for 45 s.
sleep 20
exit $status
