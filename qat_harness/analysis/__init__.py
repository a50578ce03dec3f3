"""Questions about a model or a folder of results, answered as tables."""
