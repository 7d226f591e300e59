#!/bin/bash
# A search that outlives crashes, lost nodes, pre-emption and its time limit. From the checkout,
# with your environment active: sbatch examples/slurm/cluster.sbatch
#SBATCH --nodes=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

# Slurm requeues a pre-empted job by itself. Two minutes before the time limit, ask for the same.
trap 'scontrol requeue "$SLURM_JOB_ID"; wait' USR1

# There is no srun here: the driver starts a step for each trial's workers.
python examples/cluster_digits.py "$@" &
wait $!
