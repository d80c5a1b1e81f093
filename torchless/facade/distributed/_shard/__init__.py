"""The predecessor of DTensor. Only what models without such tensors call is served."""
