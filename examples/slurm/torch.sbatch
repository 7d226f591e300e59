#!/bin/bash
# A PyTorch search that outlives pre-emption and its time limit. From the checkout, with your
# environment active: sbatch examples/slurm/torch.sbatch
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

# Slurm requeues a pre-empted job by itself. Two minutes before the time limit, ask for the same.
# Either way the ranks get SIGTERM, and the running trial is queued to be run again.
trap 'scontrol requeue "$SLURM_JOB_ID"; wait' USR1

# One task for each GPU. `optuna_mn.torch.world()` finds the others, so torchrun is not needed.
# The GPUs are asked for by node, since NCCL can fail if a task sees only its own.
srun --kill-on-bad-exit python examples/torch_resume.py &
wait $!
