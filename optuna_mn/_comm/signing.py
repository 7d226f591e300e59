"""Signatures for what torch's ranks send each other, since any user can reach their store."""

from __future__ import annotations

import hashlib
import hmac
import os
import secrets

SECRET_VARIABLE = "OPTUNA_MN_SECRET"
"""A driver sets it for its workers, and ranks under mpiexec agree on it over MPI."""

SIZE = hashlib.sha256().digest_size


def new_secret() -> str:
    return secrets.token_hex(SIZE)


class Signer:
    """Its key is made of the secret, if there is one, and of a number that is in no store."""

    def __init__(self, drawn_by_first_rank: bytes) -> None:
        secret = os.fsencode(os.environ.get(SECRET_VARIABLE, ""))
        self._key = hmac.digest(secret, drawn_by_first_rank, "sha256")

    def signature(self, data: bytes | memoryview, address: str = "") -> bytes:
        """It holds only for that address, so that a message cannot be delivered again elsewhere."""
        signed = hmac.new(self._key, f"{address}\0".encode(), "sha256")
        signed.update(data)
        return signed.digest()

    def is_signed(self, data: bytes | memoryview, signature: bytes, address: str = "") -> bool:
        return hmac.compare_digest(signature, self.signature(data, address))
