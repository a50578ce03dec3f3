"""The same application as `qat-train`, for use in a checkout."""

from qat_harness.cli.train import main

if __name__ == "__main__":
    main()
