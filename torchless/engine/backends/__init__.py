"""One folder for each back end: its driver, memory, compiler options and capabilities."""
