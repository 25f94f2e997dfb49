"""Whole models on packed weights: fused encoders, packed projections and int8."""
