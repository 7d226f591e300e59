"""A program that joins the world which its environment describes, and prints a mean."""

CHILD = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
value = torch.tensor(float(sys.argv[1]))
dist.all_reduce(value)
print(value.item() / dist.get_world_size(), dist.get_world_size())
dist.destroy_process_group()
"""
