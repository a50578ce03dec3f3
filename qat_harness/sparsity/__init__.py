"""Structured sparsity: choosing masks, attaching them to layers, and keeping them through training."""
