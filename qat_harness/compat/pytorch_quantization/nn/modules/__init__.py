"""The layers, in the modules where scripts look for them."""
