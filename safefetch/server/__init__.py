"""Services built on the reader and the sandbox."""
