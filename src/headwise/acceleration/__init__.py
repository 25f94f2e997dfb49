"""Whole models on packed weights: fused stacks, packed projections, int8 and int4."""
