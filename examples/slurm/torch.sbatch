#!/bin/bash
# A PyTorch search that outlives pre-emption and its time limit. From the checkout, with your
# environment active: sbatch examples/slurm/torch.sbatch
#SBATCH --ntasks=2
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120

# One task for each GPU. `optuna_mn.torch.world()` finds the others, so torchrun is not needed.
srun --kill-on-bad-exit python examples/torch_resume.py
status=$?

# Slurm requeues a pre-empted job by itself. One stopped by the signal above has to ask.
if ((status > 128 && ${SLURM_RESTART_COUNT:-0} < 20)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
