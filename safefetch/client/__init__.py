"""One hop of a fetch: the pool, a connection, the request going out and the body coming in."""
