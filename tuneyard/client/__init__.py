"""The Python client, and the worker's own."""

from tuneyard.client.api import Client, UnsuccessfulError

__all__ = ["Client", "UnsuccessfulError"]
