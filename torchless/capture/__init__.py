"""Recording a call, guarding what its Python read, and replaying its launches without that Python."""
