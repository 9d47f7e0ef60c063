"""`compile`: trace a function once, and run its program from then on."""
