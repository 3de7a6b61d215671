"""Samples in."""
