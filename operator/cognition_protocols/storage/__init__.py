"""The interface of a store for spans, sessions and results, and the logic that all stores share."""
