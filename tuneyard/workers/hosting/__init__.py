"""The supervisor's side of a host's attempt: operations from the server to the process, and outcomes back."""
