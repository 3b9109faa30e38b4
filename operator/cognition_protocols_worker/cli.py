"""The entry point of ``cognition-protocols-worker-cli``."""

from cognition_protocols.cli.worker import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
