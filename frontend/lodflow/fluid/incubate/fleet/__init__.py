"""Training static programs on several trainers."""
