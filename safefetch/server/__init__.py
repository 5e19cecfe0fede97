"""The MCP server and the sandbox service. A request to the service passes through:

- `listener`, which bounds connections, and `daemon`: the HTTP server, the signals and the drain.
- `app`: the token check, and the choice of handler. `replicas` takes what another replica holds.
- `api`, the JSON API; or `mcp_http` and then `mcp`, whose tools are `fetch_tool` and `python_tool`.
- `pool`: the started sandboxes. Each is lent to one user as a `lease`.
"""
