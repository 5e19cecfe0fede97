"""Code that runs in the sandbox's own interpreter, which may be any Python from 3.10 on.

The supervisor sends these modules in, so safefetch need not be installed there. They import only
the standard library and, by relative imports, each other. A cell can change any of it, so nothing
here enforces a quota or keeps a secret.
"""
