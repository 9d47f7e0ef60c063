"""The suite that every backend must pass. `lodflow conformance` runs it."""
