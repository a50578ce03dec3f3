"""Writing a quantized model in the form that ships, and checking that form against the simulation."""
