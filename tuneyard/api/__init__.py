"""HTTP dialects over the domain."""
