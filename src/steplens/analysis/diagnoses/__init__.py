"""The diagnoses. Each is a rule that looks at one rank and says what it would change."""
