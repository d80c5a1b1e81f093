"""How a launched job can end."""
