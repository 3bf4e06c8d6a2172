"""Separate Python environments for the tools that cannot share regpipe's. None holds a copy of regpipe."""
