"""Support for plugins and configs of the platform's Metrics Computation Engine (MCE)."""
