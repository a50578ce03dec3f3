"""The same application as `qat-train`, for use in a checkout."""

from qat_harness.cli import train

if __name__ == "__main__":
    train()
