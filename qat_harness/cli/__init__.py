"""The commands: `qat-train`, `qat-report` and `qat-cache`."""
