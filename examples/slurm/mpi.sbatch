#!/bin/bash
# A ChainerMN search that outlives pre-emption and its time limit. From the checkout, with your
# environment active: sbatch examples/slurm/mpi.sbatch
#SBATCH --ntasks=2
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

# Slurm requeues a pre-empted job by itself. Two minutes before the time limit, ask for the same.
# Either way the ranks get SIGTERM, and the running trial is queued to be run again.
trap 'scontrol requeue "$SLURM_JOB_ID"; wait' USR1

# MPICH 5 names its shared memory after the job and step, and fails on what a killed attempt left.
# These empty steps give each attempt a step number of its own.
for ((i = 0; i < ${SLURM_RESTART_COUNT:-0}; i++)); do srun true; done

# Without --mpi, each task would see a world of one. `srun --mpi=list` shows what your site has.
srun --mpi=pmi2 --kill-on-bad-exit python -m mpi4py examples/chainer_resume.py &
wait $!
