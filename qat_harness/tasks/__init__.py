"""Tasks, as `module:Class` in this folder. The table loads without torch."""

TASKS = {
    "classification": "classification:Classification",
    "causal_lm": "causal_lm:CausalLM",
    "segmentation": "segmentation:Segmentation",
    "detection": "detection:Detection",
}
