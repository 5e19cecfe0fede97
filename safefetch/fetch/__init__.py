"""`safe_fetch`, `Fetcher` and `check_url`."""
