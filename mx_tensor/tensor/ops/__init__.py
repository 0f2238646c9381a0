"""The handlers of torch's ops, a file for each family. Importing one registers its handlers."""

from . import attention, collectives, copies, fallback, gathers, matmul, memory, sharding, views, writes  # noqa: F401
