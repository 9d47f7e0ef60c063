"""Collectives through MPI, for any backend."""
