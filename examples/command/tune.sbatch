#!/bin/bash
# Tunes train.py on two nodes, two trials at a time, and carries on after pre-emption. From this
# folder, with your environment active: sbatch tune.sbatch
# With GPUs, ask for --gpus-per-node too: each rank then gets one.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=01:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# No srun: each trial becomes a step of this job.
exec optuna-mn run --ranks-per-trial 2 --trials "${TRIALS:-20}" \
    --minimize val_loss --step epoch --pruner median -- \
    python train.py --lr '{lr~loguniform(1e-4,1)}' --out '{checkpoint_dir}'
