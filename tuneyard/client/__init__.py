"""The Python client, and the worker's own."""

from tuneyard.client.api import Client, UnsuccessfulError
from tuneyard.client.connection import RefusedError

__all__ = ["Client", "RefusedError", "UnsuccessfulError"]
