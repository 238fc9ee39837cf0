"""Errors, dtypes, symbolic sizes and device descriptions: plain data that all layers share."""
