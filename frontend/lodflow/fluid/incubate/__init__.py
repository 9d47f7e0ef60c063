"""Of Fluid's experiments, lodflow has fleet's collective mode."""
