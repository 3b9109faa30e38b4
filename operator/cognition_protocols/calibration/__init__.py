"""Score the judge against cases with known answers, for ``cognition-protocols judge check``."""
