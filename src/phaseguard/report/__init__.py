"""Plots and the HTML page, drawn from stored results alone."""
