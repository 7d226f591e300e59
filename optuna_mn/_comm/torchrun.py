"""torchrun's variables, such as ``RANK``, from which libraries and programs learn their world."""

from __future__ import annotations

import dataclasses
import os
import uuid
from collections.abc import Sequence

NAMES = r"(LOCAL_|GROUP_|NODE_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*"
"""A pattern for the variables that describe one process, and must not pass to another world."""

DEFAULTS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
"""What torchrun sets only if the user has not."""


@dataclasses.dataclass(frozen=True)
class World:
    """The ranks of one trial, and the address at which they meet."""

    hosts: Sequence[str]
    """Each rank's host."""
    address: str
    port: int
    run_id: str = dataclasses.field(default_factory=lambda: str(uuid.uuid4()))

    def in_a_job(self, rank: int, device: int) -> dict[str, str]:
        """For a launched rank during a trial. Most variables are only corrected, if they are set.

        `device` is the rank's index on its host in the whole job, which chooses its GPU.
        """
        others = self._roles(rank) | {
            "NODE_RANK": self._host_index(rank),
            # No torchrun agent serves this address, so whoever is rank 0 there has to.
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }
        corrected = {name: value for name, value in others.items() if name in os.environ}
        return self._basics(rank, os.environ.get("LOCAL_RANK", device)) | corrected

    def in_a_worker(self, rank: int) -> dict[str, str]:
        """For a cluster's rank, which sees only its own trial's GPUs."""
        local_rank = self.hosts[:rank].count(self.hosts[rank])
        return self._basics(rank, local_rank) | {"GROUP_RANK": self._host_index(rank)}

    def as_under_torchrun(self, rank: int) -> dict[str, str]:
        """For a command. Lightning, for one, starts ranks of its own unless it finds all these."""
        elastic = {
            "ROLE_NAME": "default",
            "TORCHELASTIC_RUN_ID": self.run_id,
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_MAX_RESTARTS": "0",
        }
        return self.in_a_worker(rank) | self._roles(rank) | elastic

    def for_a_launcher(self, rank: int) -> dict[str, str]:
        """For what runs once on this rank's host. torchrun takes these for its options."""
        return {
            "PET_NNODES": str(len(set(self.hosts))),
            "PET_NPROC_PER_NODE": str(self.hosts.count(self.hosts[rank])),
            "PET_NODE_RANK": self._host_index(rank),
            "PET_MASTER_ADDR": self.address,
            "PET_MASTER_PORT": str(self.port),
        }

    def _basics(self, rank: int, local_rank: int | str) -> dict[str, str]:
        return {
            "RANK": str(rank),
            "WORLD_SIZE": str(len(self.hosts)),
            "LOCAL_RANK": str(local_rank),
            "LOCAL_WORLD_SIZE": str(self.hosts.count(self.hosts[rank])),
            "MASTER_ADDR": self.address,
            "MASTER_PORT": str(self.port),
        }

    def _roles(self, rank: int) -> dict[str, str]:
        return {
            "ROLE_RANK": str(rank),
            "ROLE_WORLD_SIZE": str(len(self.hosts)),
            "GROUP_RANK": self._host_index(rank),
            "GROUP_WORLD_SIZE": str(len(set(self.hosts))),
        }

    def _host_index(self, rank: int) -> str:
        return str(list(dict.fromkeys(self.hosts)).index(self.hosts[rank]))
