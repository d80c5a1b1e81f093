"""Any GPU with an OpenCL driver."""
