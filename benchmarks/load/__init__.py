"""The web process under a large history, a large fleet and many open pages."""
