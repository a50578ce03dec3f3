"""Adapters that let scripts for NVIDIA's toolkits run on our core. See docs/porting.md."""
