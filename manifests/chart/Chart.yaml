apiVersion: v2
name: cognition-protocols
description: Finds out whether AI agents had a coordination protocol, used it, and what it cost.
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.29.0-0"
