"""The Kubernetes API types and the operator that reconciles them."""
