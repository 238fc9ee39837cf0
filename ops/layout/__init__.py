"""The ops that only move elements about: reshaping, slicing, joining and padding."""
