"""What Fluid's readers and loaders are made of."""
