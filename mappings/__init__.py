"""What each dtype and op is in tinygrad, one file per family."""
