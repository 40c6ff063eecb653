"""Grids, the critical-budget search, and where runs execute. It is handed the function to run."""
