#!/bin/bash
# A ChainerMN search that outlives pre-emption and its time limit. From the checkout, with your
# environment active: sbatch examples/slurm/mpi.sbatch
#SBATCH --ntasks=2
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120

# Without --mpi, each task would see a world of one. `srun --mpi=list` shows what your site has.
srun --mpi=pmi2 --kill-on-bad-exit python -m mpi4py examples/chainer_resume.py
status=$?

# Slurm requeues a pre-empted job by itself. One stopped by the signal above has to ask.
if ((status > 128 && ${SLURM_RESTART_COUNT:-0} < 20)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
