"""Works out what the ranks' stacks, collectives and exceptions show."""
