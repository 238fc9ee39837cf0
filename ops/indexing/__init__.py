"""Reading and writing at positions that are data, and NumPy's subscripts."""
