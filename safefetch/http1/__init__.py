"""HTTP/1.1 with no I/O: bytes to messages and back, content codings, and text.

The client, the egress proxy and the CONNECT to an upstream proxy all use this one codec, so they
cannot disagree on where a message ends.
"""
