"""The MCP server: read-only tools, over HTTP and stdio."""
