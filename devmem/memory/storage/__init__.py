"""Tensors whose channels are packed in fours, in images where the device has them."""

from devmem.memory.storage.descriptor import STORAGE_TYPES, Bhwc, Descriptor, Storage, describe
from devmem.memory.storage.stored import StoredTensor
from devmem.memory.storage.table import ROLES, Role, TensorTable

__all__ = [
    "ROLES",
    "STORAGE_TYPES",
    "Bhwc",
    "Descriptor",
    "Role",
    "Storage",
    "StoredTensor",
    "TensorTable",
    "describe",
]
