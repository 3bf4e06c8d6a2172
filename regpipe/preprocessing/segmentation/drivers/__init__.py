"""Scripts that run in an outside tool's process. They import nothing from regpipe."""
