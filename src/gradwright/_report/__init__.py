"""Findings as a report: in a terminal, as JSON and as a web page. Nothing here imports torch."""
