"""The knowledge graph. Every Cypher statement lives here."""
