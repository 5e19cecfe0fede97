"""The proxy as a long-running command: signals, worker processes, metrics and logs."""
