"""`safefetch exec`: any command, in the sandbox's isolation and behind its proxy.

    supervisor ── bubblewrap ── init (process 1) ── the command ── what it starts

Nothing here loads the proxy or asyncio until the command is running, since they take longer to
load than a short command takes to run.
"""
