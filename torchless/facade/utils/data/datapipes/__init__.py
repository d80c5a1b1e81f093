"""DataPipes are not supported; accelerate imports one of them to test for it."""
