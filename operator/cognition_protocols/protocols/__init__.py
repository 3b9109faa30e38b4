"""The built-in protocols, declared ones, and the plugin registry."""
