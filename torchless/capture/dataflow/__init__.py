"""Follows the Python values that may differ in each replay: numbers among the arguments, and what a call reads."""
