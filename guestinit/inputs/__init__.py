"""Turns what people and the platform write into checked, frozen data."""
