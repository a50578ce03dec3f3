"""A run from its config: the schema, the stages, their cache, and sweeps."""
