"""Turning a Fluid program into core ops: traced once into a plan, or run op by op."""
