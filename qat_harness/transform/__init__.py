"""From a float model to a quantized one: rules, observation, placement, application and calibration."""
