"""ProtocolAnalysis resources that this project creates: their names, limits and clean-up."""
