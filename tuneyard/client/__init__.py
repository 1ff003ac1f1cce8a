"""HTTP clients for the server."""
