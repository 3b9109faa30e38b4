"""Evaluates ProtocolMonitors. Importing ``evaluator`` loads scipy, which is slow."""
