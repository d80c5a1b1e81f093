"""The errors of a launch, under the names that `accelerate launch` imports."""
