"""What the modes of fleet share."""
