"""Measures what the sensors catch, and how often they are wrong. See docs/detection.md."""
