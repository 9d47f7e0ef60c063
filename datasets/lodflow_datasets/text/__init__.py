"""Tab-separated text as features, with the calls of ERNIE's propeller."""
