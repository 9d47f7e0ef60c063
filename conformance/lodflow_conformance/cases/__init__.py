"""The cases. Every module here is found by the suite, and lists its records in `CASES`."""
