"""Fuses the launches on a tape. Every step is still rounded to its dtype, as if it had been stored."""
