"""libsodium, which comes with the daemon. Messages are JSON values, and keys are bytes."""

from __future__ import annotations

import ctypes
import json
import secrets
from typing import Any

from syncbn_torch._errors import SyncBNError
from syncbn_torch._native.library import NATIVE

KEY_SIZE = 32
_SEAL_OVERHEAD = 48

_sodium = ctypes.CDLL(str(next((NATIVE / "lib").glob("libsodium*"))))
_sodium.sodium_init()


def seal(value: object, public_key: bytes) -> bytes:
    """Only the holder of the secret key can open it."""
    text = json.dumps(value).encode()
    box = ctypes.create_string_buffer(len(text) + _SEAL_OVERHEAD)
    if len(public_key) != KEY_SIZE or _sodium.crypto_box_seal(
        box, text, ctypes.c_ulonglong(len(text)), public_key
    ):
        message = "the store holds a malformed public key"
        raise SyncBNError(message, "PROTOCOL")
    return box.raw


class KeyPair:
    def __init__(self, seed: bytes | None = None) -> None:
        public, self._secret = (ctypes.create_string_buffer(KEY_SIZE) for _ in range(2))
        _sodium.crypto_box_seed_keypair(public, self._secret, seed or secrets.token_bytes(KEY_SIZE))
        self.public = public.raw

    def open(self, box: bytes) -> Any:
        text = ctypes.create_string_buffer(max(len(box) - _SEAL_OVERHEAD, 0))
        size = ctypes.c_ulonglong(len(box))
        if _sodium.crypto_box_seal_open(text, box, size, self.public, self._secret):
            message = "another program has overwritten syncbn's entries in the store"
            raise SyncBNError(message, "PROTOCOL")
        return json.loads(text.raw)
