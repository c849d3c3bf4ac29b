"""How the next token is chosen: the request's parameters, the sampler, and constraints on it."""
