"""The MCP server and the sandbox service.

daemon      the listener, signals and the drain of `safefetch serve`
app         the token check, and which handler or replica a request goes to
api         the JSON API
mcp         the MCP server, with its tools in fetch_tool and python_tool
pool        started sandboxes, each lent to one user as a lease
"""
