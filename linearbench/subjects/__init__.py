"""Layers as people write them: found by SPEC, built at any shape, their parameters matched."""
