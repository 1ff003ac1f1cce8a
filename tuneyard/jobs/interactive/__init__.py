"""Interactive runs and samples: calls that are queued as operations, and done by a host.

Everything about a host's runs and operations changes under that host's lock, which is taken before any job's.
"""
