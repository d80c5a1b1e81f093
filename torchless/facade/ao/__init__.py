"""Dynamic quantisation, and what float models need of the rest, so that they can be built and run."""
