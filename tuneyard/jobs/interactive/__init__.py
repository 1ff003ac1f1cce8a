"""Interactive runs and samples: calls that are queued as operations, and done by a host.

A call goes through `runs` or `samples`, `queueing`, `delivery`, `answers` and `results`, in that order. A run is
*parked* while its state is in storage and on no host, and is *restored* by its next call.

Everything about a host's runs and operations changes under that host's lock, which is taken before any job's.
"""
