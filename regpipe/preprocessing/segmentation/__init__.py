"""Brain masks, tumor masks and tissue labels from outside tools."""
