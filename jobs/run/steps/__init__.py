"""Tasks that need each other's answers, cascades, and the turns of a job's models."""
