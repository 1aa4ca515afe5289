"""One module or package per architecture. `catalog` imports them all, which registers their networks."""
