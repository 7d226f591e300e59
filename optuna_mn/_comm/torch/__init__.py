"""The back end for torch.distributed."""
