"""Finding all that a call's Python may have read, and checking that it is still the same."""
