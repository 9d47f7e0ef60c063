"""The implementation of Fluid's readers, reader decorators and loaders."""
