"""Fleet's parameter servers, which can be imported, but not used."""
