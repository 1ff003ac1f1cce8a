"""Environments, in which a model calls tools over several turns: a class in the sandbox, or an OpenEnv server."""
