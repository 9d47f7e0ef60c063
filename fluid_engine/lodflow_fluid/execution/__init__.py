"""Running a static program: pruning it, planning it, and explaining its failures."""
